"""A locked store, then a full disk, under traffic: no request may fail and no data may be lost."""

import contextlib
import json
import resource
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor

from bench import bodies
from bench.bridge import Bridge
from bench.stress.client import ANSWERED, format_outcomes, send_request
from bench.stress.monitor import Monitor
from bench.stress.verdict import Verdict, poll_until
from bench.upstream import Upstream
from gemini_bridge.store import SqliteStore
from gemini_bridge.team.usage import rollups

SECONDS = 20
CLIENT_COUNT = 8
# With limits set, the gate needs its store.
_LIMITS = {"rpm": 10**6, "rpd": 10**8}
_DATABASE = "bridge.sqlite3"


@contextlib.contextmanager
def _lock_store(bridge):
    with contextlib.closing(sqlite3.connect(bridge.state_dir / _DATABASE, timeout=60)) as db:
        db.execute("BEGIN EXCLUSIVE")
        yield


@contextlib.contextmanager
def _simulate_full_disk(bridge):
    """Set the file size limit to 0, which fails every write and needs no privileges."""
    original = resource.getrlimit(resource.RLIMIT_FSIZE)
    bridge.map_processes(lambda process: process.rlimit(resource.RLIMIT_FSIZE, (0, original[1])))
    yield
    bridge.map_processes(lambda process: process.rlimit(resource.RLIMIT_FSIZE, original))


FAULTS = {"locked store": _lock_store, "full disk": _simulate_full_disk}


def run(directory, scale=1.0, timeout_seconds=2.0, faults=FAULTS):
    verdict = Verdict()
    with Upstream(directory) as upstream:
        for name in faults:
            with Bridge(directory, upstream, _LIMITS) as bridge:
                _run_fault(verdict, name, bridge, SECONDS * scale, timeout_seconds)
    return verdict


def _run_fault(verdict, name, bridge, seconds, timeout_seconds):
    new_member = bridge.add_member("laptop")
    before = _send_traffic(bridge, seconds / 10)
    with Monitor(bridge) as monitor, FAULTS[name](bridge):
        during = _send_traffic(bridge, seconds)
        detected = _send_until_state(bridge, "failing", during)
        during.append(
            send_request(bridge, bodies.build_path(), bodies.build_prompt(), headers=new_member)
        )
    verdict.add_check(detected, f"{name}: /healthz says that the store is failing")
    verdict.add_check(
        all(each.kind == ANSWERED for each in during),
        f"{name}: {format_outcomes(during)} meanwhile, the slowest in "
        f"{max(each.seconds for each in during):.1f} s",
    )
    verdict.check_health(monitor, timeout_seconds)

    outcomes = before + during
    verdict.add_check(_send_until_state(bridge, "ok", outcomes), f"{name}: the store recovers")
    verdict.add_check(
        all(each.kind == ANSWERED for each in outcomes),
        f"{name}: {format_outcomes(outcomes)} in all",
    )
    bridge.process.terminate()
    bridge.process.wait(150)
    _check_integrity(verdict, name, bridge, len(outcomes))


def _check_integrity(verdict, name, bridge, expected):
    file = bridge.state_dir / _DATABASE
    with contextlib.closing(sqlite3.connect(file)) as db:
        (integrity,) = db.execute("PRAGMA integrity_check").fetchone()
    verdict.add_check(integrity == "ok", f"{name}: SQLite's integrity check says {integrity}")
    with contextlib.closing(SqliteStore(file)) as store:
        stored = sum(row.counts.calls for row in rollups.read_rows(store, [rollups.ALL_TIME])[0])
    verdict.add_check(
        stored == expected, f"{name}: the stored usage has {stored:,} of {expected:,}"
    )
    members = bridge.run_command("keys", "list", forked=True)
    verdict.add_check("laptop" in members and "nightly-job" in members, f"{name}: members are kept")


def _send_until_state(bridge, state, outcomes):
    """Send requests until /healthz reports the store as `state`. Return `False` on timeout."""

    def has_state():
        outcomes.extend(_send_traffic(bridge, 0))
        # Repeated, because any worker may serve a health check.
        return all(json.loads(bridge.get("/healthz"))["store"] == state for _ in range(5))

    return poll_until(30, has_state)


def _send_traffic(bridge, seconds):
    """Send at least one request per client, for `seconds`. Half of the clients stream."""
    deadline = time.monotonic() + seconds

    def run_client(index):
        request = (bodies.build_path(streamed=index % 2), bodies.build_prompt())
        outcomes = [send_request(bridge, *request)]
        while time.monotonic() < deadline:
            time.sleep(0.02)
            outcomes.append(send_request(bridge, *request))
        return outcomes

    with ThreadPoolExecutor(CLIENT_COUNT) as pool:
        return [each for outcomes in pool.map(run_client, range(CLIENT_COUNT)) for each in outcomes]
