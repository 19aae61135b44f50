"""50 Live sessions that stream audio both ways with a TLS upstream, beside small HTTP requests."""

import asyncio
import contextlib
import http.client
import json
import random
import ssl
import statistics
import sys
import time

import trustme
from websockets.asyncio.client import connect
from websockets.asyncio.server import serve

from bench.bridge import LIVE_CONFIG, Bridge
from bench.servers import ROOT, Server
from bench.stress.monitor import Monitor
from bench.stress.verdict import Verdict
from bench.upstream import Upstream
from tests.support.bridge import MODEL, find_free_port
from tests.support.gemini import HELLO
from tests.support.live import AUDIO_INPUT, LIVE_MODEL, LIVE_PATH, TURN_COMPLETE

SESSION_COUNT = 50
SECONDS = 20
FRAMES_PER_SECOND = 25
FRAMES_PER_TURN = 100
_AUDIO = AUDIO_INPUT["realtimeInput"]["audio"]
_REPLY_TIMEOUT_SECONDS = 60


def run(directory, scale=1.0, max_added_ms=2.0):
    """Run the scenario. `max_added_ms` bounds the increase of each median."""
    verdict, seconds = Verdict(), SECONDS * min(scale, 1)
    session_count = max(round(SESSION_COUNT * scale), 1)
    authority, port, tls_port = trustme.CA(), find_free_port(), find_free_port()
    certificate, ca_bundle = directory / "live.pem", directory / "live-authority.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(certificate)
    authority.cert_pem.write_to_path(ca_bundle)
    with contextlib.ExitStack() as stack:
        command = [sys.executable, "-m", "bench.stress.live", port, tls_port, certificate]
        stack.enter_context(Server(command, directory, port, cwd=ROOT))
        upstream = stack.enter_context(Upstream(directory))
        live_url = f"https://127.0.0.1:{tls_port}"
        config = LIVE_CONFIG.format(url=upstream.base_url, live_url=live_url, model=LIVE_MODEL)
        bridge = stack.enter_context(
            Bridge(directory, upstream, config=config, REQUESTS_CA_BUNDLE=ca_bundle)
        )
        key = bridge.add_member("voice", "--monthly-budget", "100000")["x-goog-api-key"]
        tls_options = {"ssl": ssl.create_default_context(cafile=ca_bundle)}

        async def measure_all():
            return await asyncio.gather(
                _measure_sessions(f"ws{bridge.url[4:]}", key, session_count, seconds),
                _measure_sessions(f"wss://127.0.0.1:{tls_port}", key, 5, seconds, **tls_options),
                asyncio.to_thread(_measure_requests, bridge, key, seconds),
            )

        idle_requests = _measure_requests(bridge, key, seconds / 4)
        cpu_seconds = bridge.get_cpu_seconds()
        with Monitor(bridge, interval_seconds=2) as monitor:
            (relayed, correct_count), (direct, _), requests = asyncio.run(measure_all())
        frame_count = session_count * round(seconds * FRAMES_PER_SECOND)
        verdict.add_check(
            correct_count == frame_count,
            f"{correct_count:,} of {frame_count:,} frames got their own answer, in order",
        )
        verdict.check_memory(monitor)
        cpu_ms = (bridge.get_cpu_seconds() - cpu_seconds) * 1000 / len(relayed)
        verdict.add_note(
            f"the bridge used {cpu_ms:.2f} ms of CPU time per round trip, HTTP requests included"
        )
        for subject, times, baseline_name, baseline in (
            (f"round trips in {session_count} sessions", relayed, "without the bridge", direct),
            ("HTTP requests meanwhile", requests, "without sessions", idle_requests),
        ):
            added_ms = statistics.median(times) - statistics.median(baseline)
            verdict.add_check(
                added_ms < max_added_ms,
                f"{len(times):,} {subject}: {_format_times(times)}; {baseline_name}: "
                f"{_format_times(baseline)}; {added_ms:.2f} ms added (limit {max_added_ms:g})",
            )
        verdict.check_log(bridge)
    return verdict


def _format_times(times):
    p99 = statistics.quantiles(times, n=100, method="inclusive")[-1]
    return f"median {statistics.median(times):.2f} ms, p99 {p99:.1f} ms"


async def _measure_sessions(url, key, session_count, seconds, **options):
    """Return each audio frame's round trip in milliseconds, and the count of correct answers."""
    times, correct_count, headers = [], 0, {"x-goog-api-key": key}

    # Each session starts at a random time, so their frames have independent phases.
    generator = random.Random(session_count)
    delays = [generator.random() for _ in range(session_count)]

    async def run_session(index, delay):
        nonlocal correct_count
        await asyncio.sleep(delay)
        async with connect(
            url + LIVE_PATH, additional_headers=headers, compression=None, proxy=None, **options
        ) as connection:
            await connection.send(json.dumps({"setup": {"model": f"models/{LIVE_MODEL}"}}))
            await connection.recv()
            first_frame_at = time.perf_counter()
            for number in range(round(seconds * FRAMES_PER_SECOND)):
                due_at = first_frame_at + number / FRAMES_PER_SECOND
                await asyncio.sleep(due_at - time.perf_counter())
                audio = _AUDIO | {"data": f"{index:04}{number:08}{_AUDIO['data'][12:]}"}
                frame = json.dumps({"realtimeInput": {"audio": audio}})
                sent_at = time.perf_counter()
                await connection.send(frame)
                async with asyncio.timeout(_REPLY_TIMEOUT_SECONDS):
                    answer = await connection.recv()
                times.append((time.perf_counter() - sent_at) * 1000)
                correct_count += json.loads(answer) == _build_answer(audio, number + 1)

    await asyncio.gather(*map(run_session, range(session_count), delays))
    return times, correct_count


def _build_answer(audio, frame_count):
    content = {"modelTurn": {"parts": [{"inlineData": audio}]}}
    if frame_count % FRAMES_PER_TURN:
        return {"serverContent": content}
    return TURN_COMPLETE | {"serverContent": content | {"turnComplete": True}}


def _measure_requests(bridge, key, seconds):
    """Return the milliseconds of small requests, 50 a second. The first one is a warm-up."""
    times, path = [], f"/v1beta/models/{MODEL}:generateContent"
    connection = http.client.HTTPConnection(bridge.url.removeprefix("http://"), timeout=60)
    with contextlib.closing(connection):
        for _ in range(round(seconds * 50) + 3):
            sent_at = time.perf_counter()
            connection.request("POST", path, json.dumps(HELLO).encode(), {"x-goog-api-key": key})
            response = connection.getresponse()
            body = response.read()
            assert response.status == 200, body
            times.append((time.perf_counter() - sent_at) * 1000)
            time.sleep(0.02)
    return times[1:]


async def _serve_upstream(port, tls_port, certificate):
    """Answer each audio frame with the same audio. `port` answers the readiness check."""

    async def answer_frames(connection):
        await connection.recv()
        await connection.send(b'{"setupComplete":{}}')
        frame_count = 0
        async for frame in connection:
            frame_count += 1
            answer = _build_answer(json.loads(frame)["realtimeInput"]["audio"], frame_count)
            await connection.send(json.dumps(answer).encode())

    async def report_ready(reader, writer):
        await reader.read(2**10)
        writer.write(b"HTTP/1.0 200 OK\r\n\r\n")
        writer.close()

    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate)
    async with serve(answer_frames, "127.0.0.1", int(tls_port), ssl=tls, compression=None):
        await (await asyncio.start_server(report_ready, "127.0.0.1", int(port))).serve_forever()


if __name__ == "__main__":
    asyncio.run(_serve_upstream(*sys.argv[1:]))
