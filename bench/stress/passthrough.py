"""The traffic of `faults` on Chat Completions and Messages, to backends of the same API."""

import contextlib

from bench import bodies, frontends, replies
from bench.bridge import Bridge
from bench.stress import faults
from bench.stress.monitor import Monitor
from bench.stress.traffic import Traffic
from bench.stress.verdict import Verdict
from bench.upstream import Upstream

SECONDS = 60
# The upstream's encoder, by frontend and model.
_ROUTES = {
    (frontends.CHAT, bodies.OPENAI): replies.encode_openai,
    (frontends.MESSAGES, bodies.ANTHROPIC): replies.encode_anthropic,
}


def run(directory, scale=1.0, timeout_seconds=2.0):
    """Run the scenario. `timeout_seconds` bounds each health check."""
    verdict = Verdict()
    with (
        Upstream(directory) as upstream,
        Bridge(directory, upstream, **faults.build_environment()) as bridge,
        contextlib.closing(Traffic(bridge, upstream, faults.CLIENT_COUNT, [*_ROUTES])) as traffic,
    ):
        with Monitor(bridge) as monitor:
            traffic.run(SECONDS * scale)
        faults.check_requests(verdict, traffic)
        verdict.check_upstream_requests_end(upstream)
        for (frontend, model), encode_reply in _ROUTES.items():
            expected = b"".join(encode_reply(replies.build_text_chunks(), True))
            verdict.add_check(
                _fetch_stream(bridge, frontend, model) == expected,
                f"a {frontend.title} stream must equal the upstream's, byte for byte",
            )
        verdict.check_memory(monitor)
        verdict.check_health(monitor, timeout_seconds)
        verdict.check_log(bridge)
    return verdict


def _fetch_stream(bridge, frontend, model):
    body = frontend.build_body(bodies.build_prompt(), model, streamed=True)
    with contextlib.closing(bridge.connect()) as connection:
        connection.request("POST", frontend.get_path(model, True), body, bridge.headers)
        return connection.getresponse().read()
