"""deploy/nginx.conf, in a real nginx, over TLS."""

import ssl
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import parse_qs, urlsplit

import pytest
import requests
from google import genai

from tests.support.bridge import ADMIN_KEY, MODEL, wait_until
from tests.support.clocks import FastClock
from tests.support.gemini import HELLO, build_response, encode_frame
from tests.support.javascript import run_javascript
from tests.support.nginx import Nginx
from tests.support.project import (
    GRANULARITY,
    build_chunk_headers,
    build_start_headers,
    compute_sha256,
)
from tests.support.upstream import FakeResponse

pytestmark = pytest.mark.system

MB = 2**20
GENERATE = f"/v1beta/models/{MODEL}:generateContent"


@pytest.fixture
def start_nginx(tmp_path):
    started = []

    def start_proxy(bridge, **options):
        started.append(Nginx(tmp_path, bridge.url, **options))
        return started[-1]

    yield start_proxy
    for nginx in started:
        nginx.stop()


def create_sdk_client(nginx):
    tls_options = {"verify": ssl.create_default_context(cafile=nginx.authority)}
    options = {"base_url": nginx.url, "client_args": tls_options, "timeout": 200_000}
    return genai.Client(api_key=ADMIN_KEY, http_options=options)


def post_request(nginx, target, **options):
    url = target if "://" in target else nginx.url + target
    return requests.post(url, verify=nginx.authority, timeout=60, **options)


def start_upload(nginx, size):
    started = post_request(
        nginx, f"/upload/v1beta/files?key={ADMIN_KEY}", headers=build_start_headers(size)
    )
    return started.headers["X-Goog-Upload-URL"]


def test_frames_and_bodies_pass_as_they_are_sent(bridge, start_nginx, gemini):
    nginx = start_nginx(bridge)
    client, received, on_time = create_sdk_client(nginx), threading.Semaphore(0), []

    def iter_frames_in_lockstep():
        for word in ("one", "two"):
            yield encode_frame(build_response(word, finish=None))
            on_time.append(received.acquire(timeout=15))
        yield encode_frame(build_response("three"))

    gemini.script.append(FakeResponse(chunks=iter_frames_in_lockstep()))
    texts = []
    for chunk in client.models.generate_content_stream(model=MODEL, contents="Count"):
        texts.append(chunk.text)
        received.release()
    assert (texts, on_time) == (["one", "two", "three"], [True, True])

    assert client.models.generate_content(model=MODEL, contents="x" * 20 * MB).text
    assert len(gemini.received[-1].body) > 20 * MB

    # nginx must stream this body, because it has no writable directory to spool it in.
    (nginx.directory / "client_body").rmdir()
    url = start_upload(nginx, 20 * MB)
    assert post_request(nginx, url, data=bytes(20 * MB), headers=build_chunk_headers()).json()[
        "file"
    ]


def test_requests_survive_90_idle_seconds(start_bridge, start_nginx, gemini, full_length):
    speed = 1 if full_length else 20
    nginx = start_nginx(start_bridge(clock=None if full_length else FastClock(speed)), speed=speed)
    client, idle_seconds = create_sdk_client(nginx), 90 / speed
    first_frame, last_frame = (
        encode_frame(build_response("Begun. ", finish=None)),
        encode_frame(build_response("Done.")),
    )
    answers = {
        "unary": FakeResponse(build_response("Done."), delay=idle_seconds),
        "before": FakeResponse(chunks=[idle_seconds, first_frame, last_frame]),
        "between": FakeResponse(chunks=[first_frame, idle_seconds, last_frame]),
    }
    gemini.build_default_response = lambda request: answers[
        request.json["contents"][0]["parts"][0]["text"]
    ]

    def stream_text(prompt):
        if prompt == "unary":
            return client.models.generate_content(model=MODEL, contents=prompt).text
        chunks = client.models.generate_content_stream(model=MODEL, contents=prompt)
        return "".join(chunk.text for chunk in chunks)

    with ThreadPoolExecutor() as pool:
        assert list(pool.map(stream_text, answers)) == ["Done.", "Begun. Done.", "Begun. Done."]


def test_both_sdks_upload_under_a_path_prefix(bridge, start_nginx, tmp_path):
    nginx = start_nginx(bridge, prefix="/gemini")
    assert start_upload(nginx, 1).startswith(f"{nginx.url}/upload/v1beta/files?")
    content, path = b"0123456789" * (GRANULARITY // 9), tmp_path / "notes.txt"
    path.write_bytes(content)
    client = create_sdk_client(nginx)
    file = client.files.upload(file=path)
    assert client.models.generate_content(model=MODEL, contents=[file, "Sum it up."]).text
    script = "return (await ai.files.upload({file: args[0]})).sha256Hash"
    tls_options = {"NODE_EXTRA_CA_CERTS": nginx.authority}
    from_javascript = run_javascript(script, nginx.url, ADMIN_KEY, path, **tls_options)
    assert file.sha256_hash == from_javascript == compute_sha256(content)


def test_no_log_contains_a_key_or_an_upload_secret_even_after_failures(start_bridge, start_nginx):
    bridge = start_bridge(GUNICORN_CMD_ARGS="--access-logfile -")
    nginx = start_nginx(bridge)
    keyed, upload_url = f"{GENERATE}?key={ADMIN_KEY}", start_upload(nginx, 2)
    (secret,) = parse_qs(urlsplit(upload_url).query)["upload_id"]

    def list_statuses():
        return [
            post_request(nginx, keyed, json=HELLO).status_code,
            post_request(nginx, upload_url, data=b"hi", headers=build_chunk_headers()).status_code,
        ]

    assert list_statuses() == [200, 200]
    assert post_request(nginx, f"{keyed}-mistyped").status_code == 401
    assert post_request(nginx, f"{keyed}&pad={'x' * 5000}").status_code == 400
    assert post_request(nginx, f"{keyed}&pad={'x' * 9000}").status_code == 414
    assert post_request(nginx, nginx.plain_url + keyed).status_code == 400
    assert post_request(nginx, nginx.url.replace("https", "http") + keyed).status_code == 400
    bridge.kill()
    assert list_statuses() == [503, 503]
    assert post_request(nginx, keyed).json()["error"]["status"] == "UNAVAILABLE"

    wait_until(lambda: nginx.logs.count("upstream=502") == 3)
    for log in (nginx.logs, bridge.log):
        assert f'"POST {GENERATE}' in log
        assert '"POST /upload/v1beta/files' in log
        assert ADMIN_KEY not in log
        assert secret not in log


def test_rejection_before_a_large_body_is_read_reaches_the_client(bridge, start_nginx):
    nginx, body = start_nginx(bridge), bytes(20 * MB)
    for _ in range(5):
        assert post_request(nginx, f"{GENERATE}?key=mistyped", data=body).status_code == 401
        assert (
            post_request(nginx, "/upload/v1/files?upload_id=expired", data=body).status_code == 404
        )
