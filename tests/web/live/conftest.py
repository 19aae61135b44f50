import functools
import itertools

import pytest

from tests.support.bridge import ADMIN_KEY, wait_until
from tests.support.live import FakeLive, LiveClient

# One turn of `TURN_COMPLETE` costs $0.60 + $1.20 in and $2.40 out.
_CONFIG = """
[backends.gemini]
[backends.gemini.prices."gemini-*"]
input = 1000
output = 4000
audio_input = 3000
audio_output = 12000
[backends.local]
kind = "openai"
base_url = "http://127.0.0.1:9/v1"
[[routes]]
match = "voice"
to = "gemini/gemini-3.8-live"
[[routes]]
match = "llama"
to = "local"
"""
_member_numbers = itertools.count()


class Member:
    def __init__(self, bridge, connect, **limits):
        self._bridge, self.name = bridge, f"member-{next(_member_numbers)}"
        response = bridge.request("POST", "/admin/members", json={"name": self.name, **limits})
        self.key = response.json()["key"]
        # The worker knows a new key only once it has reloaded its members.
        wait_until(lambda: bridge.request("GET", "/admin/members", self.key).status_code == 403)
        self.connect = functools.partial(connect, bridge, self.key)

    def wait_for_usage(self, request_count):
        """Return the member's one usage row, once it has `request_count` requests."""

        def find_row():
            rows = self._bridge.request("GET", f"/admin/usage?member={self.name}").json()["usage"]
            return next((row for row in rows if row["calls"] >= request_count), None)

        return wait_until(find_row)


@pytest.fixture(scope="module")
def _shared_servers(start_shared_bridge):
    with FakeLive() as live:
        yield live, start_shared_bridge(live, _CONFIG, BRIDGE_MAX_WAIT=1)


@pytest.fixture
def live(_shared_servers):
    upstream = _shared_servers[0]
    upstream.sessions.clear()
    upstream.script.clear()
    return upstream


@pytest.fixture
def bridge(_shared_servers, live):
    yield _shared_servers[1]
    assert " unexpected " not in _shared_servers[1].log
    assert "Traceback" not in _shared_servers[1].log


@pytest.fixture
def gemini():
    """The upstream of a bridge from `start_bridge`, which is not shared."""
    with FakeLive() as upstream:
        yield upstream


@pytest.fixture
def connect():
    clients = []

    def connect_client(bridge, key=ADMIN_KEY, **options):
        clients.append(LiveClient(bridge.url, key, **options))
        return clients[-1]

    yield connect_client
    for client in clients:
        client.close()


@pytest.fixture
def add_member(bridge, connect):
    return functools.partial(Member, bridge, connect)
