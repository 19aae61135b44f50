import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from gemini_bridge.core.clock import Clock
from gemini_bridge.core.member import ADMIN, KEY_PREFIX, Member
from gemini_bridge.ratelimit.window import get_next_midnight
from gemini_bridge.store import MemoryStore, periodic
from gemini_bridge.team.members.authenticator import Authenticator
from gemini_bridge.team.members.repository import MemberError, MemberRepository
from tests.support.bridge import wait_until
from tests.support.clocks import START_TIME, SimulatedClock
from tests.support.gemini import build_error, build_response, encode_frame
from tests.support.page_client import PageClient
from tests.support.upstream import FakeResponse

STREAM = "streamGenerateContent?alt=sse"


def test_a_key_works_in_every_worker_until_it_is_revoked(start_worker, store_settings):
    workers = [start_worker(), start_worker()]
    laptop, job = workers[0].add("laptop"), workers[0].add("job")
    assert [each.generate(laptop).status_code for each in workers] == [200, 200]

    workers[0].member_repository.revoke_key("laptop")
    wait_until(lambda: [each.generate(laptop).status_code for each in workers] == [401, 401])
    assert workers[1].generate(job).status_code == 200


def test_a_new_key_works_at_once_after_an_unknown_key(worker):
    for name in ("laptop", "desktop"):
        assert worker.generate(f"{KEY_PREFIX}unknown").status_code == 401
        key = worker.member_repository.add_member(Member(name), worker.clock.now())
        assert worker.generate(key).status_code == 200


class GatedClock(Clock):
    """Stands still. `sleep` returns once `sleeper_count` threads have called it."""

    def __init__(self, sleeper_count):
        self.barrier = threading.Barrier(sleeper_count, timeout=20)

    def now(self):
        return START_TIME

    def sleep(self, seconds, wake=None):
        self.barrier.wait()


@pytest.mark.parametrize("key_count", [1, 40])
def test_parallel_requests_with_new_keys_all_succeed_after_one_store_read(monkeypatch, key_count):
    monkeypatch.setattr(periodic, "INTERVAL_SCALE", 600)
    store, reads = MemoryStore(), []
    authenticator = Authenticator("root", MemberRepository(store), GatedClock(80))
    assert authenticator.authenticate_key(f"{KEY_PREFIX}unknown") is None
    names = [f"member-{index}" for index in range(key_count)]
    keys = {name: MemberRepository(store).add_member(Member(name), 0) for name in names}
    read = store.read
    monkeypatch.setattr(store, "read", lambda keys: reads.append(keys) or read(keys))

    # The last key is invalid.
    expected_names = (names * 80)[:79]
    sent_keys = [*map(keys.get, expected_names), f"{KEY_PREFIX}unknown"]
    with ThreadPoolExecutor(80) as threads:
        members = list(threads.map(authenticator.authenticate_key, sent_keys))
    authenticator.close()
    assert [member and member.name for member in members] == [*expected_names, None]
    assert len(reads) == 1


def test_a_session_of_a_new_key_works_at_once_in_another_worker(start_worker, monkeypatch):
    monkeypatch.setattr(periodic, "INTERVAL_SCALE", 600)
    first, second = start_worker(), start_worker()
    assert second.generate(f"{KEY_PREFIX}unknown").status_code == 401
    reloaded_at = second.clock.now()
    cookie = PageClient(first, first.add("laptop")).cookie
    second.clock.time = reloaded_at
    assert PageClient(second, cookie=cookie).get().status_code == 200


def test_the_store_never_holds_a_key(worker, store_settings):
    key = worker.add("laptop", daily_requests=5)
    worker.generate(key)
    worker.get_report()
    stored = repr(worker.store.scan_prefix(""))
    assert "laptop" in stored
    assert key[3:] not in stored


@pytest.mark.parametrize("name", ["", " a", "a\nb", "\x1b[0m", "a" * 65, "Admin", "LAPTOP"])
def test_ambiguous_name_is_rejected(name):
    repository = MemberRepository(MemoryStore())
    repository.add_member(Member("laptop"), 0)
    with pytest.raises(MemberError):
        repository.add_member(Member(name), 0)
    assert len(repository.list_entries()) == 1


def test_neither_known_nor_unknown_keys_cause_repeated_store_reads(monkeypatch):
    monkeypatch.setattr(periodic, "INTERVAL_SCALE", 600)
    store, reads = MemoryStore(), []
    key = MemberRepository(store).add_member(Member("laptop"), 0)
    read = store.read
    monkeypatch.setattr(store, "read", lambda keys: reads.append(keys) or read(keys))
    authenticator = Authenticator("root", MemberRepository(store), SimulatedClock())
    for number in range(500):
        assert authenticator.authenticate_key(key).name == "laptop"
        assert authenticator.authenticate_key("root") is ADMIN
        assert authenticator.authenticate_key(f"guess-{number}") is None
    authenticator.close()
    assert len(reads) == 1


def test_a_member_may_use_only_its_models(worker, gemini):
    key = worker.add("laptop", models=("gemini-*-flash",))
    cache = {"model": "models/gemini-3-pro", "contents": [{"parts": [{"text": "Hi"}]}]}
    chat = {"model": "gemini-3-pro", "messages": [{"role": "user", "content": "Hi"}]}
    headers = {"x-goog-api-key": key}
    for rejected in (
        worker.generate(key, "gemini-3-pro"),
        worker.request("POST", "/v1beta/cachedContents", json=cache, headers=headers),
        worker.request("POST", "/v1/chat/completions", json=chat, headers=headers),
    ):
        assert rejected.status_code == 403
        assert "gemini-*-flash" in rejected.json["error"]["message"]
    assert not gemini.received
    assert worker.generate(key, "gemini-3.5-flash").status_code == 200


def test_daily_requests_are_shared_by_workers_and_end_at_midnight(start_worker, store_settings):
    first, second = start_worker(), start_worker()
    key = first.add("laptop", daily_requests=3)
    assert first.collect_statuses(key, 2) + second.collect_statuses(key, 2) == [200, 200, 200, 429]

    rejection, now = first.generate(key), first.clock.now()
    assert "'laptop'" in rejection.text
    assert "BridgeMemberRequestsPerDay" in rejection.text
    assert int(rejection.headers["Retry-After"]) == pytest.approx(
        get_next_midnight(now) - now, abs=1
    )
    assert first.generate(key, action="countTokens").status_code == 200

    first.clock.time = get_next_midnight(now)
    assert second.collect_statuses(key, 4) == [200, 200, 200, 429]


def test_failed_request_is_refunded_and_an_abandoned_one_is_not(worker, gemini):
    key = worker.add("laptop", daily_requests=2)
    gemini.script += [
        build_error(400),
        FakeResponse(chunks=[encode_frame(build_response("a", None)), 30.0]),
    ]
    assert worker.generate(key).status_code == 400
    worker.generate(key, action=STREAM, buffered=False).close()
    assert worker.collect_statuses(key, 2) == [200, 429]


def test_daily_tokens_count_what_the_upstream_reports(start_worker, store_settings, gemini):
    first, second = start_worker(), start_worker()
    key = first.add("laptop", daily_tokens=1000)
    usage = {"promptTokenCount": 100, "candidatesTokenCount": 300, "thoughtsTokenCount": 99}
    gemini.script += [FakeResponse(build_response("a", usage=usage))] * 2
    assert first.collect_statuses(key, 1) + second.collect_statuses(key, 2) == [200, 200, 429]
    assert first.get_report().members[0].daily_usage.tokens == 998


def test_prompt_larger_than_the_remaining_tokens_is_not_sent(worker, gemini):
    key = worker.add("laptop", daily_tokens=1000)
    rejection = worker.generate(key, body={"contents": [{"parts": [{"text": "word " * 2000}]}]})
    assert "BridgeMemberTokensPerDay" in rejection.text
    assert "Waiting will not help" in rejection.text
    assert "Retry-After" not in rejection.headers
    assert not gemini.received
    assert worker.generate(key).status_code == 200


def test_a_batch_key_leaves_a_fifth_to_the_others(start_worker):
    worker = start_worker(BRIDGE_RPD=10)
    job, laptop = worker.add("job", batch=True), worker.add("laptop")
    assert worker.collect_statuses(job, 9) == [200] * 8 + [429]
    assert "closed to batch keys" in worker.get_page().text
    assert worker.collect_statuses(laptop, 3) == [200, 200, 429]
