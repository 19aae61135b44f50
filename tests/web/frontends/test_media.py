"""OpenAI's image, speech and transcription routes, with the real `openai` SDK through gunicorn."""

import array
import base64
import io
import itertools
import json
import re
import subprocess
import wave

import openai
import pytest
from PIL import Image

from gemini_bridge.formats.media.frontend.speech import VOICES
from tests.support.bridge import MODEL, require_program
from tests.support.clocks import FastClock
from tests.support.gemini import build_error, build_response, list_turns
from tests.support.media import (
    SAMPLE_RATE,
    TONE,
    TONE_HERTZ,
    TRANSCRIPT,
    MediaGemini,
    build_blob_part,
    encode_image,
    encode_wav,
)
from tests.support.recordings import get_recording_path
from tests.support.upstream import FakeResponse

IMAGE_MODEL, SPEECH_MODEL = "gemini-3.1-flash-image", "gemini-3.8-flash-tts"
TRANSCRIPTION_MODEL = "gemini-3.5-transcribe"
ROUTES = f"""
[[routes]]
match = "tts-1-hd"
to = ["gemini/gemini-2.5-flash-preview-tts"]
[[routes]]
match = "gpt-4o-transcribe"
to = ["gemini/{TRANSCRIPTION_MODEL}"]
"""
WAV, PNG = encode_wav(TONE), encode_image((8, 8), "png")


@pytest.fixture(scope="module")
def servers(start_shared_bridge):
    with MediaGemini() as upstream:
        bridge = start_shared_bridge(upstream, ROUTES)
        yield bridge, upstream, bridge.create_openai_client()


def generate_image(client, **options):
    return client.images.generate(**{"model": IMAGE_MODEL, "prompt": "A moon"} | options)


def edit_image(client, **options):
    defaults = {"model": IMAGE_MODEL, "prompt": "Añade a moon", "image": PNG}
    return client.images.edit(**defaults | options)


def create_speech(client, **options):
    defaults = {"model": SPEECH_MODEL, "input": "Hello", "voice": "alloy"}
    return client.audio.speech.create(**defaults | options)


def transcribe_audio(client, **options):
    defaults = {"model": TRANSCRIPTION_MODEL, "file": ("a.wav", WAV)}
    return client.audio.transcriptions.create(**defaults | options)


def decode_audio(data, audio_format):
    """Return the samples in `data`. mpg123 shares no encoder with the bridge."""
    if audio_format == "mp3":
        command = [require_program("mpg123"), "--quiet", "--stdout", "--no-resync", "-"]
        return subprocess.run(command, input=data, capture_output=True, check=True).stdout
    if audio_format == "pcm":
        return data
    with wave.open(io.BytesIO(data)) as file:
        assert file.getparams()[:3] == (1, 2, SAMPLE_RATE)
        return file.readframes(file.getnframes())


def count_cycles(samples):
    signs = [sample > 0 for sample in array.array("h", samples) if abs(sample) > 6000]
    return sum(after > before for before, after in itertools.pairwise([False, *signs]))


def get_sent_parts(upstream):
    return list_turns(upstream.received[-1].json)[0][1]


@pytest.mark.parametrize(
    ("options", "expected_format", "expected_size", "expected_config"),
    [
        ({}, "PNG", (1024, 1024), None),
        ({"size": "512x512", "quality": "hd"}, "PNG", (512, 512), {"aspectRatio": "1:1"}),
        (
            {"size": "1536x1024", "output_format": "webp"},
            "WEBP",
            (1536, 1024),
            {"aspectRatio": "3:2"},
        ),
        (
            {"size": "2048x1152", "output_format": "jpeg", "output_compression": 50},
            *("JPEG", (2048, 1152), {"aspectRatio": "16:9", "imageSize": "2K"}),
        ),
    ],
)
def test_image_has_the_requested_format_and_size(
    client, upstream, options, expected_format, expected_size, expected_config
):
    [entry] = generate_image(client, background="auto", **options).data
    image = Image.open(io.BytesIO(base64.b64decode(entry.b64_json)))
    assert (image.format, image.size) == (expected_format, expected_size)
    assert image.getpixel((9, 9)) == pytest.approx((255, 0, 0), abs=5)
    assert upstream.received[0].json["generationConfig"].get("imageConfig") == expected_config


def test_each_image_is_one_request_and_matching_bytes_are_unchanged(client, upstream):
    response = generate_image(client, n=3, output_format="jpeg", response_format="url")
    expected = "data:image/jpeg;base64," + base64.b64encode(encode_image((1024, 1024))).decode()
    assert [entry.url for entry in response.data] == [expected] * len(upstream.billed)
    assert response.usage.total_tokens == 3 * upstream.billed[0]["totalTokenCount"]


def test_edit_sends_every_image_with_its_real_type(client, upstream):
    jpeg = encode_image((8, 8))
    response = edit_image(client, image=[("a.png", PNG), ("b.png", jpeg)], n=1, size="256x256")
    assert Image.open(io.BytesIO(base64.b64decode(response.data[0].b64_json))).size == (256, 256)
    expected = [build_blob_part("image/png", PNG), build_blob_part("image/jpeg", jpeg)]
    assert get_sent_parts(upstream) == [*expected, {"text": "Añade a moon"}]
    url = "data:image/png;base64," + base64.b64encode(PNG).decode()
    edit_image(client, image=openai.omit, images=[{"image_url": url}])
    assert get_sent_parts(upstream)[0] == expected[0]


@pytest.mark.parametrize("model", [SPEECH_MODEL, "tts-1-hd"])
@pytest.mark.parametrize(
    ("audio_format", "content_type"),
    [(None, "audio/mpeg"), ("wav", "audio/wav"), ("pcm", "audio/pcm")],
)
def test_speech_decodes_to_the_upstream_audio(client, model, audio_format, content_type):
    speech = create_speech(client, model=model, response_format=audio_format or openai.omit)
    assert speech.response.headers["Content-Type"] == content_type
    samples = decode_audio(speech.content, audio_format or "mp3")
    assert count_cycles(samples) == pytest.approx(TONE_HERTZ, abs=2)
    assert samples == TONE if audio_format else 1 <= len(samples) / len(TONE) < 1.1


def test_recorded_speech_keeps_its_length_and_loudness(client, upstream):
    recording = get_recording_path("rig/speech.yaml").read_text()
    original = base64.b64decode(re.search(r'"data":"([^"]+)"', recording)[1])
    upstream.script.append(FakeResponse(build_response([build_blob_part("audio/wav", original)])))
    expected, actual = (
        array.array("h", decode_audio(*each))
        for each in ((original, "wav"), (create_speech(client).content, "mp3"))
    )
    assert 0 <= len(actual) - len(expected) < SAMPLE_RATE / 10
    assert sum(map(abs, actual)) == pytest.approx(sum(map(abs, expected)), rel=0.1)


def test_voices_and_style_are_mapped_for_each_model(client, upstream):
    for voice in (*VOICES, "Gacrux"):
        create_speech(client, voice=voice, response_format="pcm")
    assert len({request.body for request in upstream.received}) == 14
    style = {"instructions": "Whisper.", "speed": 1.5}
    create_speech(client, **style)
    expected = "Whisper. Speak at 1.5 times normal speed"
    assert get_sent_parts(upstream) == [
        {"text": "Hello", "speechMetadata": {"style": expected + "."}}
    ]
    create_speech(client, model="tts-1-hd", **style)
    assert get_sent_parts(upstream) == [{"text": f"{expected}:\nHello"}]


@pytest.mark.parametrize("model", [TRANSCRIPTION_MODEL, "gpt-4o-transcribe", MODEL])
def test_transcription_is_adapted_to_the_model_that_serves_it(client, upstream, model):
    assert (
        transcribe_audio(client, model=model, language="de-CH", prompt="ZyntriQ").text == TRANSCRIPT
    )
    assert get_sent_parts(upstream)[-1] == build_blob_part("audio/wav", WAV)
    assert b"ZyntriQ" in upstream.received[0].body and b"de-CH" in upstream.received[0].body
    assert transcribe_audio(client, model=model, response_format="text") == TRANSCRIPT + "\n"


def test_audio_type_comes_from_the_content_before_the_name(client, upstream):
    large_webm = b"\x1a\x45\xdf\xa3" + bytes(3 * 2**20)
    for data, expected in ((large_webm, "audio/webm"), (b"\0\0\0 ftypM4A ", "audio/m4a")):
        transcribe_audio(client, file=("recording.wav", data))
        assert get_sent_parts(upstream) == [build_blob_part(expected, data)]


def test_timestamps_become_segments_and_subtitles(client):
    granularities = {"timestamp_granularities": ["word", "segment"]}
    verbose = transcribe_audio(client, response_format="verbose_json", **granularities)
    type(verbose).model_validate(verbose.to_dict())
    assert [(each.start, each.end, each.text) for each in verbose.segments] == [
        *((0.1, 1.0, "Hello there."), (61.25, 63.5, "R&D calling"))
    ]
    assert (verbose.words[2].word, verbose.duration) == ("R&D", 63.5)
    assert transcribe_audio(client, response_format="srt") == (
        "1\n00:00:00,100 --> 00:00:01,000\nHello there.\n\n"
        "2\n00:01:01,250 --> 00:01:03,500\nR&D calling\n\n"
    )
    vtt = transcribe_audio(client, response_format="vtt")
    assert vtt.startswith("WEBVTT\n\n00:00:00.100 --> 00:00:01.000\n") and "R&amp;D" in vtt


def test_streamed_requests_get_their_final_events(client):
    assert [event.type for event in generate_image(client, stream=True)] == [
        "image_generation.completed"
    ]
    assert [event.type for event in edit_image(client, stream=True)] == ["image_edit.completed"]
    delta, done = transcribe_audio(client, stream=True)
    assert delta.delta == done.text == TRANSCRIPT
    events = create_speech(client, stream_format="sse", response_format="pcm").text
    assert base64.b64decode(json.loads(events.split("\n")[1][5:])["audio"]) == TONE


@pytest.mark.parametrize(
    ("send", "options", "cause"),
    [
        (
            generate_image,
            {"model": "dall-e-3"},
            f"match = 'dall-e-3' and to = ['gemini/{IMAGE_MODEL}",
        ),
        (edit_image, {"model": "gpt-image-1"}, IMAGE_MODEL),
        (create_speech, {"model": "tts-1"}, SPEECH_MODEL),
        (transcribe_audio, {"model": "whisper-1"}, TRANSCRIPTION_MODEL),
        (generate_image, {"model": None}, "`model` is required"),
        (generate_image, {"output_format": "svg"}, "'svg' cannot be produced"),
        (generate_image, {"background": "transparent"}, "`background`"),
        (generate_image, {"size": "9000x9000"}, "`size`"),
        (generate_image, {"n": 11}, "$.n"),
        (generate_image, {"frame_count": 4}, "`frame_count`"),
        (edit_image, {"mask": PNG}, "`mask`"),
        (edit_image, {"image": b"Not an image"}, "`image` must be"),
        (create_speech, {"response_format": "opus"}, "'opus' cannot be produced"),
        (create_speech, {"input": ""}, "$.input"),
        (transcribe_audio, {"response_format": "diarized_json"}, "'diarized_json' cannot"),
        (transcribe_audio, {"model": MODEL, "response_format": "srt"}, "no timestamps"),
        (transcribe_audio, {"file": ("a.wav", b"")}, "empty file"),
        (transcribe_audio, {"file": ("a.txt", b"Notes")}, "`file` must be"),
        (transcribe_audio, {"include": ["logprobs"]}, "`include`"),
    ],
)
def test_unsupported_request_is_rejected_by_name(client, upstream, send, options, cause):
    with pytest.raises(openai.BadRequestError) as rejection:
        send(client, **options)
    assert cause in rejection.value.body["message"] and not upstream.received


def test_malformed_form_is_rejected(servers):
    for content_type in ("multipart/form-data", "multipart/form-data; boundary=x", "audio/wav"):
        response = servers[0].request(
            "POST", "/v1/audio/transcriptions", data=WAV, headers={"Content-Type": content_type}
        )
        assert response.status_code == 400 and "multipart" in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("send", "reply", "status", "cause"),
    [
        (generate_image, build_response("I will not."), 422, "I will not."),
        (generate_image, build_response([], "IMAGE_SAFETY"), 400, "IMAGE_SAFETY"),
        (generate_image, build_response([build_blob_part("image/png", PNG[:45])]), 502, "decoded"),
        (create_speech, {"promptFeedback": {"blockReason": "OTHER"}}, 400, "content filter"),
        (create_speech, build_response([build_blob_part("audio/ogg", TONE)]), 502, "audio/ogg"),
        (transcribe_audio, build_response("Half of", "MAX_TOKENS"), 422, "MAX_TOKENS"),
    ],
)
def test_incomplete_reply_is_an_error(client, upstream, send, reply, status, cause):
    upstream.script.append(FakeResponse(reply))
    with pytest.raises(openai.APIStatusError, match=cause) as failure:
        send(client, **({"size": "256x256"} if send is generate_image else {}))
    assert failure.value.status_code == status


def test_member_limits_and_prices_apply(worker, gemini):
    details = [{"modality": "IMAGE", "tokenCount": 1000}]
    usage = {
        "promptTokenCount": 1,
        "candidatesTokenCount": 1000,
        "candidatesTokensDetails": details,
    }
    reply = build_response([build_blob_part("image/png", PNG)], usage=usage)
    gemini.script.extend([FakeResponse(reply)] * 2)
    # With a response cache, the second image must not be a copy of the first.
    key = worker.add("artist", daily_requests=2, models=(IMAGE_MODEL,), response_cache=3600)

    def post_request(key=key, **fields):
        body, headers = {"model": IMAGE_MODEL} | fields, {"Authorization": f"Bearer {key}"}
        return worker.request("POST", "/v1/images/generations", json=body, headers=headers)

    assert post_request("wrong", prompt="a").status_code == 401
    assert post_request(prompt="a", model="gemini-3-pro-image").status_code == 403
    assert post_request(prompt="a", n=2).status_code == 200 and len(gemini.received) == 2
    assert post_request(prompt="b").status_code == 429
    worker.service.team.usage.flush()
    total_cost = sum(row["cost_usd"] for row in worker.admin("GET", "usage?days=1").json["usage"])
    assert total_cost == pytest.approx(2 * 1000 * 60 / 1e6, abs=1e-4)


def test_keep_alives_leave_the_audio_valid(start_bridge, gemini):
    bridge = start_bridge(clock=FastClock(200), BRIDGE_FIRST_BYTE_SECONDS=0.1)
    client = bridge.create_openai_client()
    reply = build_response([build_blob_part("audio/wav", WAV)])
    for audio_format in ("mp3", "wav"):
        # The backoff after the 503 exceeds BRIDGE_FIRST_BYTE_SECONDS.
        gemini.script += [build_error(503), FakeResponse(reply)]
        speech = create_speech(client, response_format=audio_format)
        assert "Content-Length" not in speech.response.headers
        samples = decode_audio(speech.content, audio_format)
        assert len(samples) > len(TONE)
        assert count_cycles(samples) == pytest.approx(TONE_HERTZ, abs=2)
