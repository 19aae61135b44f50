"""Many concurrent bodies of up to 100 MB, in each expensive structure, within 512 MB of memory."""

import itertools
import zlib
from concurrent.futures import ThreadPoolExecutor

from bench import bodies
from bench.bodies import (
    ANTHROPIC,
    CHAT_PATH,
    GEMINI,
    MB,
    OPENAI,
    build_chat,
    build_path,
    build_prompt,
)
from bench.bridge import Bridge
from bench.stress.client import ANSWERED, REJECTED, format_outcomes, send_request
from bench.stress.monitor import Monitor
from bench.stress.verdict import Verdict
from bench.upstream import Upstream, build_plan

MACHINE_MB = 512
CLIENT_COUNT = 12
# Smaller bodies are tested too: more are admitted at once, and they may pass a size limit.
SIZES = (100 * MB, 48 * MB, 25 * MB, 8 * MB, 4 * MB, 1 * MB)
# Typical bodies of this size must still succeed.
TYPICAL_SIZE = 4 * MB

_TAG = "Large"
_MARKER = "HOLE"


def _expand_marker(body, item, size):
    """Return `body` with its marker replaced by `size` bytes of repeated `item`."""
    return body.replace(b'"HOLE"', (item + b",") * (size // (len(item) + 1)) + item)


def _build_text(size):
    # One emoji makes Python store the string at four bytes per character.
    return "🙂" + "Plain words, line by line.\n" * (size // 28)


def _build_image(text, size):
    return bodies.build_image(size, text)


def _build_chat_image(text, size):
    image = {"url": f"data:image/png;base64,{bodies.generate_base64(size)}"}
    return build_chat([{"type": "text", "text": text}, {"type": "image_url", "image_url": image}])


def _build_tiny_parts(text, size):
    return _expand_marker(build_prompt(text, _MARKER), b'{"text":"a"}', size)


def _build_tiny_results(text, size):
    result = {"name": "query", "response": {"rows": [_MARKER]}}
    contents = [
        {"role": "user", "parts": [{"text": text}]},
        {"role": "model", "parts": [{"functionCall": {"name": "query", "args": {}}}]},
        {"role": "user", "parts": [{"functionResponse": result}]},
    ]
    return _expand_marker(bodies.encode({"contents": contents}), b"{}", size)


def _build_tiny_schema(text, size):
    tool = {"name": "pick", "parametersJsonSchema": {"type": "object", "examples": [_MARKER]}}
    request = {
        "contents": [{"parts": [{"text": text}]}],
        "tools": [{"functionDeclarations": [tool]}],
    }
    return _expand_marker(bodies.encode(request), b"{}", size)


def _build_chat_tiny_parts(text, size):
    return _expand_marker(
        build_chat([{"type": "text", "text": text}, _MARKER]), b'{"type":"text","text":"a"}', size
    )


def _build_chat_tiny_schema(text, size):
    function = {"name": "pick", "parameters": {"type": "object", "examples": [_MARKER]}}
    return _expand_marker(
        build_chat(text, tools=[{"type": "function", "function": function}]), b"{}", size
    )


def _encode_plain(body):
    return body, {}


def _encode_chunked(body):
    return (memoryview(body)[offset : offset + 2**16] for offset in range(0, len(body), 2**16)), {}


def _encode_gzip_bomb(body):
    compressor = zlib.compressobj(wbits=31)
    prefix = compressor.compress(body[:-1]) + compressor.flush(zlib.Z_FULL_FLUSH)
    spaces = compressor.compress(b" " * 4 * MB) + compressor.flush(zlib.Z_FULL_FLUSH)
    # 400 GB in all, so that the scenario ends even if the bridge never rejects it.
    return itertools.chain([prefix], itertools.repeat(spaces * 50, 2000)), {
        "Content-Encoding": "gzip"
    }


# name: (path, (prompt, size) -> body, transfer encoder, whether the body is typical)
CASES = {
    "image": (build_path(GEMINI), _build_image, _encode_plain, True),
    "chunked-image": (build_path(GEMINI), _build_image, _encode_chunked, True),
    "endless-gzip": (
        build_path(GEMINI),
        lambda text, size: build_prompt(text),
        _encode_gzip_bomb,
        False,
    ),
    "tiny-parts": (build_path(GEMINI), _build_tiny_parts, _encode_plain, False),
    "tiny-results": (build_path(GEMINI), _build_tiny_results, _encode_plain, False),
    "openai-image": (build_path(OPENAI), _build_image, _encode_plain, True),
    "openai-text": (
        build_path(OPENAI),
        lambda text, size: build_prompt(text + _build_text(size)),
        _encode_plain,
        True,
    ),
    "openai-tiny-parts": (build_path(OPENAI), _build_tiny_parts, _encode_plain, False),
    "openai-tiny-results": (build_path(OPENAI), _build_tiny_results, _encode_plain, False),
    "openai-tiny-schema": (build_path(OPENAI), _build_tiny_schema, _encode_plain, False),
    "anthropic-image": (build_path(ANTHROPIC), _build_image, _encode_plain, True),
    "chat-image": (CHAT_PATH, _build_chat_image, _encode_plain, True),
    "chat-text": (
        CHAT_PATH,
        lambda text, size: build_chat(text + _build_text(size)),
        _encode_plain,
        True,
    ),
    "chat-tiny-parts": (CHAT_PATH, _build_chat_tiny_parts, _encode_plain, False),
    "chat-tiny-schema": (CHAT_PATH, _build_chat_tiny_schema, _encode_plain, False),
}


def run(directory, scale=1.0, cases=CASES, sizes=SIZES):
    """Run `cases`. `scale` multiplies the client count, but not the sizes or the memory limit."""
    verdict = Verdict()
    with Upstream(directory) as upstream:
        for name in cases:
            with Bridge(directory, upstream) as bridge:
                _run_case(verdict, name, bridge, scale, sizes)
    return verdict


def _run_case(verdict, name, bridge, scale, sizes):
    url_path, make_body, encode, is_typical = CASES[name]
    # The upstream pauses, so that the requests overlap.
    text = build_plan(_TAG, "ok", pause=0.5)

    def post(body):
        content, headers = encode(body)
        return send_request(bridge, url_path, content, _TAG, headers)

    outcomes, largest = [], 0
    with Monitor(bridge, 0.02, stop_at_mb=3 * MACHINE_MB) as monitor:
        # An endless body is the same at every size.
        for size in sizes[:2] if encode is _encode_gzip_bomb else sizes:
            # Smaller bodies need more clients to fill the bridge's memory budget.
            client_count = max(round(max(CLIENT_COUNT, 100 * MB / size) * scale), 2)
            with ThreadPoolExecutor(client_count) as pool:
                outcomes += pool.map(post, [make_body(text, size)] * client_count)
            if any(each.kind == ANSWERED for each in outcomes[-client_count:]):
                largest = max(largest, size)
    verdict.add_check(
        max(monitor.peak_pss_mb, monitor.peak_worker_mb) <= MACHINE_MB,
        f"{name}: all processes peaked at {monitor.peak_pss_mb:.0f} MB PSS and the largest "
        f"worker at {monitor.peak_worker_mb:.0f} MB (limit {MACHINE_MB}); "
        f"the slowest /healthz took {monitor.slowest_health:.1f} s",
    )
    if bridge.process.poll() is not None:
        verdict.add_check(False, f"{name}: the bridge was stopped at the memory limit")
        return
    success_count = sum(each.kind == ANSWERED for each in outcomes)
    rejection_count = sum(
        each.kind == REJECTED and each.status in (400, 413, 503) for each in outcomes
    )
    afterwards = send_request(bridge, build_path(), build_prompt())
    verdict.add_check(
        success_count + rejection_count == len(outcomes)
        and (not is_typical or largest >= TYPICAL_SIZE)
        and afterwards.kind == ANSWERED
        and not monitor.health_failures,
        f"{name}: {format_outcomes(outcomes)}; the largest answered was {largest / MB:g} MB; "
        f"{monitor.health_failures} health checks failed; a small request afterwards: {afterwards}",
    )
