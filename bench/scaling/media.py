"""Images, speech and transcription, against the same media in Gemini's API, and Live sessions."""

import base64
import contextlib
import io
import json
import math
import random
from functools import partial

import urllib3
from PIL import Image

from bench import bodies
from bench.bridge import LIVE_CONFIG
from bench.scaling.measurement import BUDGET_USD, Row, check_result
from tests.support import live
from tests.support.gemini import build_response
from tests.support.media import TONE, TRANSCRIPT, build_blob_part, encode_wav

_IMAGE_MODEL, _SPEECH_MODEL = "gemini-3.1-flash-image", "gemini-3.8-flash-tts"
_TRANSCRIPTION_MODEL = "gemini-3.5-transcribe"
_MP3_BYTES_PER_SECOND = 8000
_FRAMES_PER_TURN = 50


def _prepare_request(build_case, testbed, size, is_enabled):
    """`build_case(size)` returns the model, the two requests, the reply's part and a validator."""
    model, (path, body, content_type), gemini_body, part, is_correct = build_case(size)
    bridge = testbed.get_bridge(is_enabled)
    usage = {"promptTokenCount": 12, "candidatesTokenCount": 1000}
    headers = bridge.create_member()
    gemini_reply = bodies.encode(build_response([part], usage=usage))
    if is_enabled:
        headers["Content-Type"] = content_type
    else:
        path, body, is_correct = bodies.build_path(model), gemini_body, gemini_reply.__eq__

    def send_request():
        testbed.upstream.media_reply = gemini_reply
        _, reply = bridge.send_request("POST", path, body, headers)
        testbed.upstream.media_reply = None
        check_result(is_correct(reply), reply[:300])

    return bridge.build_operation(send_request, warm_up_count=1, min_rounds=1)


def _build_image_case(output_format, pixel_count):
    """The model returns a JPEG of smooth noise, which compresses about as a photograph does."""
    edge = math.isqrt(pixel_count)
    pixels = random.Random(0).randbytes(3 * (edge // 8) ** 2)
    image = Image.frombytes("RGB", (edge // 8,) * 2, pixels).resize((edge, edge))
    image.save(jpeg := io.BytesIO(), "jpeg", quality=90)

    def is_correct(reply):
        data = base64.b64decode(json.loads(reply)["data"][0]["b64_json"])
        result = Image.open(io.BytesIO(data))
        return (result.format.lower(), result.size) == (output_format, image.size)

    fields = {"model": _IMAGE_MODEL, "prompt": "Phobos", "output_format": output_format}
    request = ("/v1/images/generations", bodies.encode(fields), "application/json")
    part = build_blob_part("image/jpeg", jpeg.getvalue())
    return _IMAGE_MODEL, request, bodies.build_prompt(), part, is_correct


def _build_speech_case(audio_format, seconds):
    samples = TONE * seconds

    def is_correct(reply):
        if audio_format == "wav":
            return reply.endswith(samples)
        return abs(len(reply) / _MP3_BYTES_PER_SECOND - seconds) < 0.2

    fields = {"model": _SPEECH_MODEL, "input": "Hello.", "response_format": audio_format}
    request = ("/v1/audio/speech", bodies.encode(fields), "application/json")
    part = build_blob_part("audio/wav", encode_wav(samples))
    return _SPEECH_MODEL, request, bodies.build_prompt(), part, is_correct


def _build_transcription_case(seconds):
    audio, text = encode_wav(TONE * seconds), " ".join([TRANSCRIPT] * seconds)
    fields = {"model": _TRANSCRIPTION_MODEL, "file": ("speech.wav", audio, "audio/wav")}
    return (
        _TRANSCRIPTION_MODEL,
        ("/v1/audio/transcriptions", *urllib3.encode_multipart_formdata(fields)),
        bodies.build_prompt("", build_blob_part("audio/wav", audio)),
        {"audioTranscription": {"text": text}},
        lambda reply: json.loads(reply)["text"] == text,
    )


def _prepare_live_session(testbed, frame_count, is_enabled):
    """Each frame is 100 ms of the client's audio, and each turn gets one second of the model's."""
    server = testbed.get_resource("live", live.FakeLive)
    config = LIVE_CONFIG.format(
        url=testbed.upstream.url, live_url=server.url, model=live.LIVE_MODEL
    )
    bridge = testbed.get_bridge(is_enabled, config)
    key = bridge.create_member(**{"monthly_budget": BUDGET_USD} if is_enabled else {})

    def run_session():
        with contextlib.closing(live.LiveClient(bridge.url, key["x-goog-api-key"])) as client:
            client.start_session()
            for start in range(0, frame_count, _FRAMES_PER_TURN):
                for _ in range(min(_FRAMES_PER_TURN, frame_count - start)):
                    client.send_json(live.AUDIO_INPUT)
                client.complete_turn()
        audio_count = sum("realtimeInput" in str(each) for each in server.sessions.pop().messages)
        check_result(audio_count == frame_count, f"{audio_count} frames were relayed")

    return bridge.build_operation(run_session, warm_up_count=1, min_rounds=1)


def _build_row(title, unit, sizes, build_case):
    prepare = partial(_prepare_request, build_case)
    return Row(f"{title}, against Gemini's API", "OpenAI media", unit, sizes, prepare)


ROWS = [
    Row(
        "Live, with a budget against none", "WebSocket", "frames", (10, 300), _prepare_live_session
    ),
    *(
        _build_row(f"Image as {name}", "pixels", (2**16, 2**20), partial(_build_image_case, name))
        for name in ("png", "jpeg")
    ),
    *(
        _build_row(f"Speech as {name}", "seconds", (1, 15), partial(_build_speech_case, name))
        for name in ("mp3", "wav")
    ),
    _build_row("Transcription", "seconds", (1, 30), _build_transcription_case),
]
