"""Reservations, with several workers in one process. The model costs $1.50 in and $9 out."""

import collections
import itertools
import json
import random
import re
from types import SimpleNamespace

import pytest

from gemini_bridge.formats.gemini.metadata import read_metadata
from gemini_bridge.store import MemoryStore, StoreError, periodic
from gemini_bridge.team.usage.balances import ZERO, Amount, BalanceRepository, read_balances
from tests.support.bridge import ADMIN_KEY, wait_until
from tests.support.clocks import SimulatedClock
from tests.support.gemini import build_error, build_response, encode_frame
from tests.support.upstream import FakeResponse

STREAM = "streamGenerateContent?alt=sse"
VIDEO = {"fileData": {"fileUri": "https://www.youtube.com/watch?v=a"}}


def build_body(*parts, **config):
    parts = [{"text": part} if isinstance(part, str) else part for part in parts]
    return {"contents": [{"role": "user", "parts": parts}], "generationConfig": config}


def build_stream(prompt_tokens, output_tokens):
    usage = {"promptTokenCount": prompt_tokens, "candidatesTokenCount": output_tokens}
    return FakeResponse(chunks=[encode_frame(build_response("a", usage=usage))])


def get_member_report(worker):
    return next(each for each in worker.get_report().members if each.name == "laptop")


@pytest.mark.parametrize("seed", range(12))
def test_a_limit_is_exceeded_by_at_most_one_request(start_worker, gemini, seed):
    rng = random.Random(seed)
    workers = [start_worker(BRIDGE_MAX_WAIT=0) for _ in range(rng.randint(1, 3))]
    name, limit, input_rate, output_rate, request_rate = [
        ("monthly_budget", rng.uniform(0.5, 3), 1.5e-6, 9e-6, 0),
        ("daily_tokens", rng.randint(100_000, 900_000), 1, 1, 0),
        ("daily_requests", rng.randint(5, 25), 0, 0, 1),
    ][seed % 3]
    key = workers[0].add("laptop", **{name: limit})
    costs = [
        tokens[0] * input_rate + tokens[1] * output_rate + request_rate
        for _, tokens in send_random_requests(rng, workers, gemini, lambda: key)
    ]
    assert sum(costs[:-1]) <= limit and sum(costs) > 0.9 * limit
    use = [get_member_report(worker) for worker in workers][-1]
    counted = use.daily_usage and (
        use.daily_usage.requests if request_rate else use.daily_usage.tokens
    )
    assert (counted or use.month_spent) == pytest.approx(sum(costs))


@pytest.mark.parametrize("seed", range(8))
def test_member_group_and_total_budgets_hold_together_while_members_move(
    start_worker, gemini, seed
):
    rng = random.Random(seed)
    budgets = {"total": rng.uniform(3, 7), "red": rng.uniform(1, 3), "blue": rng.uniform(1, 3)}
    budgets |= {"member-0": rng.uniform(0.3, 1), "member-1": rng.uniform(0.3, 1)}
    settings = {"BRIDGE_MAX_WAIT": 0, "BRIDGE_MONTHLY_BUDGET": f"{budgets['total']:.9f}"}
    workers = [start_worker(**settings) for _ in range(rng.randint(1, 3))]
    groups = [workers[0].add_group(name, monthly_budget=budgets[name]) for name in ("red", "blue")]
    group_by_name = {f"member-{index}": groups[index % 2] for index in range(5)}
    keys = {
        name: workers[0].add(name, monthly_budget=budgets.get(name), group=group)
        for name, group in group_by_name.items()
    } | {"admin": ADMIN_KEY}
    scopes_by_key = {}

    def choose_key():
        name = rng.choice(list(keys))
        if name != "admin" and rng.random() < 0.1:
            group_by_name[name] = rng.choice([*groups, None])
            for worker in workers:
                worker.update_member(name, keys[name], group=group_by_name[name])
        group = group_by_name.get(name)
        scopes_by_key[keys[name]] = ("total", name, group and group.name)
        return keys[name]

    costs = collections.defaultdict(list)
    for key, tokens in send_random_requests(rng, workers, gemini, choose_key):
        for scope in scopes_by_key[key]:
            costs[scope].append(tokens[0] * 1.5e-6 + tokens[1] * 9e-6)

    assert [name for name, budget in budgets.items() if sum(costs[name][:-1]) > budget] == []
    assert any(sum(costs[name]) > 0.9 * budgets[name] for name in ("total", "red", "blue"))
    report = [worker.get_report() for worker in workers][-1]
    counted = {
        each.group.name if each.group else "total": each.usage.used for each in report.budgets
    }
    assert counted == pytest.approx({name: sum(costs[name]) for name in ("total", "red", "blue")})
    balances = read_balances(
        workers[0].store, list(workers[0].store.scan_prefix("balance:")), report.at
    )
    assert [balance for balance in balances if balance.in_flight or balance.waiters] == []


def send_random_requests(rng, workers, gemini, choose_key):
    """Send overlapping streams. Yield the key and the token counts of each that is admitted."""
    open_streams = []
    for _ in range(90):
        if open_streams and rng.random() < 0.4:
            with open_streams.pop(rng.randrange(len(open_streams))) as stream:
                stream.get_data()
            continue
        digit_count, output_limit = rng.randint(1, 9000), rng.choice([None, 100, 8000, 30_000])
        has_video, candidate_count = rng.random() < 0.1, rng.choice([1, 1, 1, 3])
        body = build_body(
            "7" * digit_count,
            *[VIDEO] * has_video,
            maxOutputTokens=output_limit,
            candidateCount=candidate_count,
        )
        # The worst case: each digit is a token, and each candidate reaches its output limit.
        tokens = (digit_count + 180_000 * has_video, (output_limit or 65_536) * candidate_count)
        is_rejected_upstream = rng.random() < 0.1
        gemini.script.clear()
        gemini.script.append(build_error(400) if is_rejected_upstream else build_stream(*tokens))
        key = choose_key()
        stream = rng.choice(workers).generate(key, action=STREAM, body=body, buffered=False)
        if stream.status_code == 200:
            open_streams.append(stream)
            yield key, tokens
        else:
            stream.close()
    for stream in open_streams:
        with stream:
            stream.get_data()


@pytest.mark.parametrize(
    "unbounded",
    [
        build_body(VIDEO, maxOutputTokens=1),
        build_body({"inlineData": {"mimeType": "audio/mp3", "data": "AAAA"}}, maxOutputTokens=1),
        build_body("Hi", maxOutputTokens=1) | {"tools": [{"urlContext": {}}]},
        build_body("Hi", maxOutputTokens=60_000, candidateCount=2),
    ],
)
def test_request_of_unknown_size_runs_exclusively_on_a_small_budget(
    start_worker, gemini, unbounded
):
    worker = start_worker(BRIDGE_MAX_WAIT=0)
    key = worker.add("laptop", monthly_budget=1)
    gemini.script.append(build_stream(10, 1))
    with worker.generate(key, action=STREAM, body=unbounded, buffered=False) as stream:
        rejection = worker.generate(key)
        assert (stream.status_code, rejection.status_code) == (200, 429)
        assert "Requests in progress have reserved" in rejection.text
        assert rejection.headers["Retry-After"] == "5"
    assert worker.collect_statuses(key, 1) == [200]


def test_a_request_waits_for_another_workers_request_to_end(start_worker, gemini):
    first, second = start_worker(), start_worker()
    key = first.add("laptop", monthly_budget=0.5)
    gemini.script.append(build_stream(10, 1))
    stream = first.generate(key, action=STREAM, buffered=False)
    sleep, started = second.clock.sleep, second.clock.now()

    def end_stream_after_three_seconds(*arguments):
        sleep(*arguments)
        if second.clock.now() - started >= 3:
            stream.close()

    second.clock.sleep = end_stream_after_three_seconds
    assert second.collect_statuses(key, 1) == [200]
    assert gemini.received[1].at > gemini.received[0].at
    assert second.clock.now() - started == pytest.approx(3, abs=0.2)


def test_a_dead_workers_reservation_expires_and_a_live_workers_does_not(start_worker, gemini):
    first, second = start_worker(), start_worker(BRIDGE_MAX_WAIT=0)
    key = first.add("laptop", monthly_budget=0.5)
    gemini.script.append(build_stream(10, 1))
    with first.generate(key, action=STREAM, buffered=False):
        balances = first.service.team.reservations.balances
        for _ in range(6):
            first.clock.sleep(20)
            balances.flush()
        assert second.collect_statuses(key, 1) == [429]

        balances.close()  # It renews no lease from here on.
        first.clock.sleep(30)
        assert second.collect_statuses(key, 1) == [200]


def test_reconciling_with_the_usage_counts_spend_once(worker, gemini):
    key = worker.add("laptop", monthly_budget=10)
    for _ in range(4):
        gemini.script.append(build_stream(100_000, 50_000))
        assert worker.generate(key, action=STREAM).status_code == 200
        worker.get_report()
        worker.clock.sleep(61)
    assert get_member_report(worker).month_spent == 2.4


def test_another_worker_reconciles_without_counting_delayed_spend_twice(start_worker, gemini):
    first, second = start_worker(), start_worker()
    key = first.add("laptop", monthly_budget=100)
    first.service.team.reservations.balances.close()  # Its timer would hide the race.
    gemini.script += [build_stream(1, 50_000), build_error(400)]
    first.generate(key, action=STREAM)
    first.service.team.usage.flush()
    second.generate(key)
    assert get_member_report(first).month_spent == pytest.approx(0.45, abs=1e-5)


@pytest.mark.parametrize("applied_flags", list(itertools.product([False, True], repeat=2)))
def test_unacknowledged_writes_count_usage_once(monkeypatch, applied_flags):
    monkeypatch.setattr(periodic, "INTERVAL_SCALE", 600)
    store, clock, keys = MemoryStore(), SimulatedClock(), ["balance:total"]
    remaining_flags, usage = list(applied_flags), Amount(1, 10, 100)

    def update_without_acknowledgement(updated_keys, change, *arguments):
        if updated_keys != keys or not remaining_flags:
            return store.update(updated_keys, change, *arguments)
        if remaining_flags.pop(0):
            store.update(keys, change, *arguments)
        else:
            change(store.read(keys))
        raise StoreError("timed out")

    def add_usage(repository):
        return repository.update(keys, lambda found, now: (ZERO, found[0].used), used=usage)

    balances = BalanceRepository(SimpleNamespace(update=update_without_acknowledgement), clock)
    other_balances = BalanceRepository(store, clock)
    balances.end_job(keys, "job", usage)
    assert [add_usage(balances).requests for _ in range(2)] == [2, 3]
    add_usage(other_balances)
    with pytest.raises(StoreError):
        balances.flush()
    add_usage(other_balances)
    assert add_usage(balances).requests == 4
    balances.close()
    other_balances.close()
    assert read_balances(store, keys, clock.now())[0].used == Amount(6, 60, 600)


def test_interrupted_attempts_count_their_prompts(worker, gemini):
    key = worker.add("laptop", monthly_budget=10, daily_requests=100)
    body = build_body("word " * 80_000)
    gemini.script += [FakeResponse(disconnect=True)] * 10
    assert [worker.generate(key, body=body).status_code for _ in range(5)] == [502] * 5
    use = get_member_report(worker)
    assert use.counts.input_tokens == pytest.approx(10 * 100_000, rel=0.001)
    assert use.month_spent == use.counts.cost_usd == pytest.approx(1.5, rel=0.001)
    assert use.daily_usage.requests == 5


def test_a_retry_after_an_interrupted_attempt_must_fit_too(worker, gemini):
    key = worker.add("laptop", monthly_budget=0.2)
    gemini.script.append(FakeResponse(disconnect=True))
    assert worker.generate(key, body=build_body("word " * 80_000)).status_code == 502
    assert len(gemini.received) == 1


def test_the_last_allowed_request_is_retried_after_an_interruption(worker, gemini):
    key = worker.add("laptop", daily_requests=1)
    gemini.script.append(FakeResponse(disconnect=True))
    assert worker.collect_statuses(key, 2) == [200, 429]


def test_a_raised_limit_applies_at_once(worker):
    key = worker.add("laptop", daily_requests=1)
    assert worker.collect_statuses(key, 2) == [200, 429]
    worker.member_repository.update_member("laptop", daily_requests=2)
    wait_until(lambda: worker.service.team.authenticator.authenticate_key(key).daily_requests == 2)
    assert worker.collect_statuses(key, 2) == [200, 429]


@pytest.mark.parametrize("text", ["Привет, мир! " * 17_000, "你好😀" * 9, "a\\u0041 é" * 5000])
def test_escapes_do_not_change_the_token_estimate(text):
    escaped, raw = (json.dumps(build_body(text), ensure_ascii=only) for only in (True, False))
    assert read_metadata(escaped.encode()).tokens == read_metadata(raw.encode()).tokens
    assert read_metadata(raw.encode()).tokens == len(raw.encode()) // 4


@pytest.mark.parametrize(
    ("path", "field"), [("chat/completions", "messages"), ("responses", "input")]
)
def test_escapes_do_not_change_a_translated_requests_estimate(worker, path, field):
    headers = {"x-goog-api-key": worker.add("laptop", daily_tokens=1)}
    body = {"model": "gemini-3.5-flash", field: [{"role": "user", "content": "Привет " * 9000}]}
    estimates = [
        re.search(r"about (\d+)", worker.request("POST", f"/v1/{path}", **options).text)[1]
        for only_ascii in (True, False)
        for options in [{"data": json.dumps(body, ensure_ascii=only_ascii), "headers": headers}]
    ]
    assert estimates[0] == estimates[1]
