"""A fake upstream, in its own process, that serves the Gemini, OpenAI and Anthropic APIs.

It reads each request fully and replies immediately, with one write per stream frame. A prompt from
`build_plan` overrides that behaviour for each attempt.
"""

import asyncio
import collections
import contextlib
import functools
import json
import re
import socket
import ssl
import struct
import sys
import time
from pathlib import Path
from typing import ClassVar

from bench import bodies, replies
from bench.servers import ROOT, Server

_PLAN = re.compile(rb"PLAN (\w+) ([\d.]+) ([\w,]+)")
_LENGTH = re.compile(rb"\r\ncontent-length: *(\d+)")
_STREAM_FLAG = re.compile(rb'"stream": ?true')
_STREAM_HEAD = (
    b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
)
_STREAM_END = b"0\r\n\r\n"
_BLANK_LINE = b"1\r\n\n\r\n"
_ERROR_PAGE = b"<html><head><title>Bad Gateway</title></head><body>Try again.</body></html>"
_OTHER_MODELS = {replies.encode_openai: bodies.OPENAI, replies.encode_anthropic: bodies.ANTHROPIC}


def build_plan(tag, *steps, pause=0.0):
    """Return a prompt. Attempt n gets `steps[n]` or the last, with `pause` between frames.

    ok: the answer.  held: the same, but its end waits for `release`.  flood: an 8 MB answer.
    prompt: the first frame, one pause, then all the rest.
    503, page: Google's error, a proxy's HTML 502.  page200: that page under a 200.
    reset, stall: no response.  cut: half, then a closed connection.  stop: half, validly framed.
    """
    return f"PLAN {tag} {pause:f} {','.join(steps)} "


class Upstream(Server):
    """With `tls`, clients must trust `ca_bundle`: the default CAs plus this server's CA."""

    def __init__(self, directory, cores=None, tls=False):
        # Imported here, since they would dominate the startup time of the server's process.
        import requests
        import trustme

        from tests.support.bridge import find_free_port

        port = find_free_port()
        command = [sys.executable, "-m", "bench.upstream", port]
        self.base_url = f"http://127.0.0.1:{port}"
        if tls:
            authority, tls_port = trustme.CA(), find_free_port()
            certificate, self.ca_bundle = directory / "upstream.pem", directory / "authorities.pem"
            authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
                certificate
            )
            default = Path(requests.certs.where()).read_bytes()
            self.ca_bundle.write_bytes(default + authority.cert_pem.bytes())
            command += [tls_port, certificate]
            self.base_url = f"https://127.0.0.1:{tls_port}"
        super().__init__(command, directory, port, cores=cores, ready_path="/counts", cwd=ROOT)

    def get_counts(self):
        """Return the total `requests` and `bytes`, and the number of planned replies `open`."""
        return collections.Counter(json.loads(self.get("/counts")))

    def release(self):
        """Complete the replies that a `held` step is currently delaying."""
        self.get("/release")

    def start_outage(self, model, seconds):
        """Return 503 for `model` for `seconds`. Those attempts consume no plan step."""
        self.get(f"/down/{model}/{seconds}")


def _encode_response(body, status="200 OK", content_type="application/json", headers=""):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    head = f"HTTP/1.1 {status}\r\nContent-Type: {content_type}\r\nContent-Length: {len(body)}\r\n"
    return f"{head}{headers}\r\n".encode() + body


def _encode_overloaded(vendor):
    error = {"code": 503, "message": "High demand.", "status": "UNAVAILABLE"}
    if vendor is replies.encode_interaction:
        error = {"code": "service_unavailable", "message": "High demand."}
    return _encode_response({"error": error}, "503 Service Unavailable")


def _find_plan(chunks):
    """Search a body's `chunks` for a plan. Above 1 MB, search only the start and the end."""
    if sum(map(len, chunks)) > bodies.MB:
        chunks = [*(p[:1024] for p in chunks[:2]), *(p[-1024:] for p in chunks[-2:])]
    return _PLAN.search(b"".join(chunks))


def _build_writes(vendor, streamed, chunks):
    frames = vendor(chunks, streamed)
    if not streamed:
        return [_encode_response(frames[0])]
    writes = [b"%x\r\n%b\r\n" % (len(frame), frame) for frame in frames]
    writes[0] = _STREAM_HEAD + writes[0]
    writes[-1] += _STREAM_END
    return writes


@functools.cache
def _get_default_writes(vendor, streamed):
    return _build_writes(vendor, streamed, replies.build_text_chunks())


@functools.cache
def _encode_embeddings(count):
    vector = {"values": replies.VECTOR}
    return _encode_response({"embeddings": [vector] * count} if count else {"embedding": vector})


class _Connection(asyncio.Protocol):
    counts: ClassVar = collections.Counter()
    attempts: ClassVar = collections.Counter()
    released: ClassVar = asyncio.Event()
    down_until: ClassVar = collections.Counter()

    def connection_made(self, transport):
        self.transport, self.task = transport, None
        self.head, self.body, self.remaining_bytes = b"", [], None

    def connection_lost(self, error):
        if self.task:
            self.task.cancel()

    def data_received(self, data):
        if self.remaining_bytes is None:
            self.head, found, data = (self.head + data).partition(b"\r\n\r\n")
            if not found:
                return
            length = _LENGTH.search(self.head.lower())
            self.remaining_bytes = int(length[1]) if length else 0
        self.body.append(data)
        self.remaining_bytes -= len(data)
        if self.remaining_bytes <= 0:
            head, body = self.head, self.body
            self.head, self.body, self.remaining_bytes = b"", [], None
            for write in self.handle_request(head, body):
                if not self.transport.is_closing():
                    self.transport.write(write)

    def handle_request(self, head, chunks):
        path = head.split(b" ", 2)[1]
        if path == b"/release":
            self.released.set()
            _Connection.released = asyncio.Event()
        if path.startswith(b"/down/"):
            model, seconds = path.decode().split("/")[2:]
            self.down_until[model] = time.monotonic() + float(seconds)
        if path.startswith((b"/counts", b"/release", b"/down/")):
            return [_encode_response(self.counts)]
        size = sum(map(len, chunks))
        self.counts["requests"] += 1
        self.counts["bytes"] += size
        if path.startswith(b"/upload/"):
            return [self.handle_upload(path, size)]
        if b"mbedContent" in path:
            return [
                _encode_embeddings(b"".join(chunks).count(b'"content"') if b"batch" in path else 0)
            ]
        endpoint = path.decode().partition("?")[0].rpartition("/")[2]
        if b"enerateContent" in path:
            vendor, streamed = replies.encode_gemini, b":stream" in path
        elif vendor := replies.ENCODER_BY_ENDPOINT.get(endpoint):
            # The flag is usually last, and a search of a long history would load this process.
            streamed = bool(
                _STREAM_FLAG.search(chunks[-1][-256:]) or _STREAM_FLAG.search(b"".join(chunks))
            )
        else:
            return [
                _encode_response(
                    {"error": {"code": 404, "message": "No such path."}}, "404 Not Found"
                )
            ]
        if time.monotonic() < self.down_until[_OTHER_MODELS.get(vendor, bodies.GEMINI)]:
            return [_encode_overloaded(vendor)]
        if plan_match := _find_plan(chunks):
            tag, pause, steps = (group.decode() for group in plan_match.groups())
            steps = steps.split(",")
            step = steps[min(self.attempts[tag], len(steps) - 1)]
            self.attempts[tag] += 1
            self.counts["open"] += 1
            self.task = asyncio.create_task(
                self.run_step(step, float(pause), vendor, streamed, tag)
            )
            self.task.add_done_callback(lambda _: self.counts.subtract(["open"]))
            return []
        return self.assign_unique_id(vendor, _get_default_writes(vendor, streamed))

    def assign_unique_id(self, vendor, writes):
        if vendor is not replies.encode_interaction:
            return writes
        return [replies.number_interaction(write, self.counts["requests"]) for write in writes]

    def handle_upload(self, path, size):
        origin = "http://{}:{}".format(*self.transport.get_extra_info("sockname"))
        if b"upload_id" not in path:
            url = f"{origin}/upload/v1beta/files?upload_id=bench&upload_protocol=resumable"
            return _encode_response(
                b"", headers=f"X-Goog-Upload-URL: {url}\r\nX-Goog-Upload-Status: active\r\n"
            )
        name = f"files/bench{self.counts['requests']}"
        file = {"name": name, "uri": f"{origin}/v1beta/{name}", "sizeBytes": str(size)}
        return _encode_response({"file": file}, headers="X-Goog-Upload-Status: final\r\n")

    async def run_step(self, step, pause, vendor, streamed, tag):
        write, released = self.transport.write, self.released
        chunks = ["flood " * 2700] * 512 if step == "flood" else replies.build_text_chunks(tag)
        writes = self.assign_unique_id(vendor, _build_writes(vendor, streamed, chunks))
        match step:
            case "ok" | "held" | "flood":
                for each in writes[:-1]:
                    write(each)
                    if not released.is_set():
                        await asyncio.sleep(pause)
                while step == "held" and not await _is_set_within(0.5, released):
                    write(_BLANK_LINE if streamed else b"")  # Prevents a read timeout.
                if not streamed:
                    await asyncio.sleep(pause)
                write(writes[-1])
            case "prompt":
                write(writes[0])
                await asyncio.sleep(pause)
                write(b"".join(writes[1:]))
            case "503":
                write(_encode_overloaded(vendor))
            case "page" | "page200":
                write(
                    _encode_response(
                        _ERROR_PAGE, "502 Bad Gateway" if step == "page" else "200 OK", "text/html"
                    )
                )
            case "reset":
                connection = self.transport.get_extra_info("socket")
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                self.transport.abort()
            case "stall":
                await asyncio.Future()
            case "cut":
                response = b"".join(writes)
                write(response[: len(response) // 2])
                self.transport.close()
            case "stop" if streamed:
                write(b"".join(writes[: len(writes) // 2]) + _STREAM_END)
            case "stop":
                write(_encode_response(vendor(chunks, False)[0][:200]))


async def _is_set_within(seconds, event):
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(event.wait(), seconds)
    return event.is_set()


async def _serve_forever(port, tls_port=None, certificate=None):
    listen = functools.partial(
        asyncio.get_running_loop().create_server, _Connection, "127.0.0.1", backlog=4096
    )
    if certificate:
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        context.load_cert_chain(certificate)
        await listen(int(tls_port), ssl=context)
    await (await listen(int(port))).serve_forever()


if __name__ == "__main__":
    asyncio.run(_serve_forever(*sys.argv[1:]))
