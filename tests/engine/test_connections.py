"""HTTP response framing, proxies and connection reuse."""

import contextlib
import gzip
import itertools
import json
import os
import select
import socket
import ssl
import threading
import time

import pytest
import trustme

from gemini_bridge.core.context import RequestContext
from gemini_bridge.core.errors import ApiError
from gemini_bridge.core.operation import Operation
from gemini_bridge.core.request import Request
from gemini_bridge.providers import connections
from tests.backends.test_http import send_request
from tests.support.bridge import ADMIN_KEY, MODEL
from tests.support.gemini import FakeGemini, build_response
from tests.support.live import FakeLive, LiveClient
from tests.support.upstream import FakeResponse

BODY = json.dumps(build_response("Hi")).encode()
COMPLETE_RESPONSE = b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(BODY), BODY)
GZIP_HEAD = b"HTTP/1.0 200 OK\r\nContent-Encoding: gzip\r\n\r\n"
# Larger than the socket buffers of a loopback connection.
LARGE_REQUEST = b'{"contents":[{"role":"user","parts":[{"text":"%b"}]}]}' % (b"x" * 12 * 2**20)


@contextlib.contextmanager
def run_server(handle):
    """Yield the port of a server that passes each connection to `handle`, then closes it."""

    def accept_connections(listener):
        with contextlib.suppress(OSError):
            while True:
                with listener.accept()[0] as client:
                    handle(client)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept_connections, args=(listener,), daemon=True).start()
        try:
            yield listener.getsockname()[1]
        finally:
            # A blocked `accept` survives `close`, and could resume on another test's descriptor.
            with contextlib.suppress(OSError):
                listener.shutdown(socket.SHUT_RDWR)


def serve_reply(reply):
    return run_server(lambda client: client.recv(2**16) and client.sendall(reply))


@pytest.mark.parametrize(
    "reply",
    [
        b"HTTP/1.0 200 OK\r\n\r\n" + BODY,
        b"HTTP/1.1 103 Early Hints\r\n\r\n" + COMPLETE_RESPONSE,
        b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n%x;a=b\r\n%b\r\n0\r\nEnd: x\r\n\r\n"
        % (len(BODY), BODY),
        COMPLETE_RESPONSE.replace(b"OK\r\n", b"OK\r\ncontent-length:  %d\r\nA: b\r\n" % len(BODY)),
        COMPLETE_RESPONSE.replace(b"Length: ", b"Length: %d, " % len(BODY)),
        GZIP_HEAD + gzip.compress(BODY[:9]) + gzip.compress(b"") + gzip.compress(BODY[9:]),
        GZIP_HEAD + gzip.compress(BODY) + bytes(8),
    ],
    ids=[
        *("no length", "an interim response", "extensions and trailers", "repeated length"),
        *("length list", "gzip members", "gzip padding"),
    ],
)
@pytest.mark.parametrize("read_size", [1, 2**16])
def test_each_framing_gives_the_body(make_interface, monkeypatch, reply, read_size):
    recv = socket.socket.recv

    def recv_response(sock, size):
        return recv(sock, size if sock.gettimeout() is None else read_size)

    monkeypatch.setattr(socket.socket, "recv", recv_response)
    with serve_reply(reply) as port:
        assert send_request(make_interface(BRIDGE_GEMINI_URL=f"http://127.0.0.1:{port}")) == BODY


@pytest.mark.parametrize(
    "reply",
    [
        *(COMPLETE_RESPONSE[:-5], b"SSH-2.0-OpenSSH\r\n", b"HTTP/1.1 200 OK\r\nA: " + b"b" * 2**19),
        COMPLETE_RESPONSE.replace(b"OK\r\n", b"OK\r\nContent-Length: 5\r\n"),
        GZIP_HEAD + gzip.compress(BODY) + gzip.compress(b" ")[:-3],
    ],
    ids=["cut", "not HTTP", "endless head", "conflicting lengths", "truncated gzip member"],
)
def test_a_broken_response_is_a_502(make_interface, reply):
    with serve_reply(reply) as port, pytest.raises(ApiError, match=r"502.*broke"):
        send_request(make_interface(BRIDGE_GEMINI_URL=f"http://127.0.0.1:{port}"))


def test_an_idle_connection_that_was_closed_is_not_used_again(make_interface):
    closed = threading.Event()

    def handle_connection(client):
        client.recv(2**16)
        client.sendall(COMPLETE_RESPONSE)
        client.shutdown(socket.SHUT_RDWR)
        closed.set()

    with run_server(handle_connection) as port:
        interface = make_interface(BRIDGE_GEMINI_URL=f"http://127.0.0.1:{port}", BRIDGE_MAX_WAIT=0)
        send_request(interface)
        closed.wait(10)
        assert send_request(interface) == BODY


@pytest.fixture
def tls_context(monkeypatch, tmp_path):
    """Return a server TLS context whose certificate the bridge trusts."""
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tmp_path / "ca.pem"))
    for name in ("no_proxy", "NO_PROXY", "https_proxy", "HTTPS_PROXY", "http_proxy", "HTTP_PROXY"):
        monkeypatch.delenv(name, raising=False)
    return context


@contextlib.contextmanager
def serve_proxy(upstream_port, tls_context=None, on_data=lambda data: None):
    """Yield the port of a proxy that tunnels to `upstream_port`, and calls `on_data` per read."""

    def serve_tunnel(client):
        with contextlib.ExitStack() as stack:
            if tls_context:
                client = stack.enter_context(tls_context.wrap_socket(client, server_side=True))
            on_data(client.recv(2**16))
            upstream = stack.enter_context(socket.create_connection(("127.0.0.1", upstream_port)))
            client.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            while data := (ready := select.select([upstream, client], [], [])[0][0]).recv(2**16):
                on_data(data)
                (upstream if ready is client else client).sendall(data)

    with run_server(serve_tunnel) as port:
        yield port


def test_tls_goes_through_the_proxys_tunnel(make_interface, monkeypatch, tls_context):
    proxy_requests = []
    with (
        FakeGemini(tls=tls_context) as upstream,
        serve_proxy(int(upstream.url.split(":")[2]), on_data=proxy_requests.append) as port,
    ):
        monkeypatch.setenv("https_proxy", f"http://user:word@127.0.0.1:{port}")
        assert b"Gemini." in send_request(make_interface(BRIDGE_GEMINI_URL=upstream.url))
    assert proxy_requests[0].startswith(
        b"CONNECT " + upstream.url.removeprefix("https://").encode()
    )
    assert b"Basic dXNlcjp3b3Jk" in proxy_requests[0]
    assert "Proxy-Authorization" not in upstream.received[0].headers


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_a_live_session_goes_through_the_proxys_tunnel(start_bridge, tls_context, scheme):
    reads, proxy_tls = [], tls_context if scheme == "https" else None
    with (
        FakeLive(tls=tls_context) as upstream,
        serve_proxy(int(upstream.url.split(":")[2]), proxy_tls, reads.append) as port,
    ):
        bridge = start_bridge(
            BRIDGE_GEMINI_URL=upstream.url,
            REQUESTS_CA_BUNDLE=os.environ["REQUESTS_CA_BUNDLE"],
            https_proxy=f"{scheme}://127.0.0.1:{port}",
        )
        with contextlib.closing(LiveClient(bridge.url, ADMIN_KEY)) as client:
            client.start_session().send_json({"realtimeInput": {"text": "x" * 2**21}})
            client.complete_turn()
    assert reads[0].startswith(b"CONNECT ") and len(upstream.sessions[0].messages[1]) > 2**21


def test_a_slow_https_proxy_gets_a_large_request_intact(make_interface, monkeypatch, tls_context):
    monkeypatch.setattr(connections, "POLL_INTERVAL", 0.01)
    read_numbers = itertools.count()

    def stall_periodically(data):
        if next(read_numbers) % 200 == 20:
            time.sleep(0.15)

    with (
        FakeGemini(tls=tls_context) as upstream,
        serve_proxy(int(upstream.url.split(":")[2]), tls_context, stall_periodically) as port,
    ):
        monkeypatch.setenv("https_proxy", f"https://127.0.0.1:{port}")
        upstream.script.append(FakeResponse(BODY))
        interface = make_interface(BRIDGE_GEMINI_URL=upstream.url, BRIDGE_MAX_WAIT=0)
        assert interface.handle(Request(Operation.GENERATE, MODEL, LARGE_REQUEST)).body == BODY
        assert b"Gemini." in send_request(interface)
    assert upstream.received[0].body == LARGE_REQUEST


@pytest.mark.parametrize("scheme", ["http", "https"])
@pytest.mark.parametrize("closes", [True, False], ids=["closes", "stops reading"])
@pytest.mark.parametrize("status", [200, 413])
def test_a_response_during_the_upload_is_returned(
    make_interface, monkeypatch, tls_context, scheme, closes, status
):
    monkeypatch.setattr(connections, "POLL_INTERVAL", 0.02)
    body = BODY if status == 200 else b'{"error": {"message": "Over 1 MB."}}'
    requests, finished = [], threading.Event()

    def respond_early(client):
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with tls_context.wrap_socket(client, True) if scheme == "https" else client as stream:
            requests.append(stream.recv(2**10))
            stream.sendall(
                b"HTTP/1.1 %d X\r\nContent-Length: %d\r\n\r\n" % (status, len(body)) + body
            )
            if not closes:
                finished.wait(30)

    with run_server(respond_early) as port, contextlib.ExitStack() as stack:
        stack.callback(finished.set)
        url = f"{scheme}://127.0.0.1:{port}"
        interface = make_interface(
            BRIDGE_GEMINI_URL=url, BRIDGE_UPSTREAM_TIMEOUT=3, BRIDGE_MAX_WAIT=0
        )
        request, record = Request(Operation.GENERATE, MODEL, LARGE_REQUEST), RequestContext()
        if status == 200:
            assert interface.handle(request, record).body == BODY
        else:
            with pytest.raises(ApiError, match=r"413.*Over 1 MB"):
                interface.handle(request, record)
    assert len(requests) == len(record.attempts) == 1


@pytest.mark.parametrize(
    ("status", "location", "expected"),
    [
        (307, "https://user:secret@new.example:8/secret?secret", "to https://new.example:8, which"),
        (301, "/secret", "HTTP 301 with a redirect to another path"),
        (407, "", "HTTP 407 with no error object"),
    ],
)
def test_an_invalid_endpoint_gets_one_request(make_interface, gemini, status, location, expected):
    gemini.script.extend([FakeResponse(b"<html>", status, headers={"Location": location})] * 5)
    with pytest.raises(ApiError, match=f"502.*{expected}.*base_url") as raised:
        send_request(make_interface())
    assert len(gemini.received) == 1 and "secret" not in raised.value.message


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/messages"])
def test_sdks_get_a_no_retry_header_for_a_redirect(worker, gemini, path):
    gemini.script.append(FakeResponse(b"", 307))
    body = {"model": MODEL, "max_tokens": 9, "messages": [{"role": "user", "content": "Hi"}]}
    reply = worker.request("POST", path, json=body, headers={"x-api-key": ADMIN_KEY})
    assert (reply.status_code, reply.headers["X-Should-Retry"]) == (502, "false")
