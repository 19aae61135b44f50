"""A failing store fails no request, loses no usage and admits no unknown key."""

import contextlib
import sqlite3

import pytest
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from gemini_bridge.store import StoreError, sqlite
from tests.support.bridge import ADMIN_KEY, wait_until


@contextlib.contextmanager
def lock_database(directory):
    with contextlib.closing(sqlite3.connect(directory / "state/bridge.sqlite3")) as other:
        other.execute("BEGIN EXCLUSIVE")
        yield


@contextlib.contextmanager
def stop_redis(server):
    with redis.Redis.from_url(server.url, retry=Retry(NoBackoff(), 0)) as client:
        client.shutdown(
            save=True
        )  # This must be atomic, or Redis itself would lose the last writes.
    server.process.wait()
    yield
    server.start()


@contextlib.contextmanager
def fill_redis(server):
    with redis.Redis.from_url(server.url) as client:
        client.config_set("maxmemory", 1)
        yield
        client.config_set("maxmemory", 0)


@pytest.fixture(params=[lock_database, stop_redis, fill_redis])
def outage(request, tmp_path, monkeypatch):
    """Return the settings for a store, and a context manager in which that store fails."""
    if request.param is lock_database:
        monkeypatch.setattr(sqlite, "LOCK_TIMEOUT", 0.05)
        return {}, lock_database(tmp_path)
    server = request.getfixturevalue("redis_server")
    return {"REDIS_URL": server.url}, request.param(server)


def test_members_are_served_and_their_usage_is_stored_afterwards(
    start_worker, outage, request, monkeypatch
):
    settings, failure = outage
    worker = start_worker(**settings)
    laptop, job = worker.add("laptop"), worker.add("job", daily_requests=4)
    assert worker.collect_statuses(job, 1) == [200]

    with failure:
        assert worker.collect_statuses(laptop, 5) == [200] * 5
        assert worker.collect_statuses(job, 4) == [200, 200, 200, 429]
        # Only a readable store can show that a key is invalid.
        is_readable = request.node.callspec.params["outage"] is not stop_redis
        assert worker.collect_statuses("gb-unknown", 2) == [401 if is_readable else 503] * 2
        with pytest.raises(StoreError):
            worker.service.team.usage.flush()

    def is_stored():
        with contextlib.suppress(StoreError):
            return {
                use.name: (use.counts.calls, use.daily_usage) for use in worker.get_report().members
            }

    wait_until(lambda: (found := is_stored()) and found["job"][1].requests == 4)
    assert [calls for calls, _ in wait_until(is_stored).values()] == [5, 5]
    # The second worker must outwait the background writes of the first.
    monkeypatch.setattr(sqlite, "LOCK_TIMEOUT", 15)
    assert start_worker(**settings).collect_statuses(job, 1) == [429]


def test_worker_that_never_loaded_the_members_reports_it(start_worker, redis_server):
    key = start_worker(REDIS_URL=redis_server.url).add("laptop")
    with stop_redis(redis_server):
        worker = start_worker(REDIS_URL=redis_server.url)
        assert worker.collect_statuses(key, 1) + worker.collect_statuses("gb-unknown", 1) == [
            503,
            503,
        ]
        assert worker.collect_statuses(ADMIN_KEY, 1) == [200]
    wait_until(lambda: worker.collect_statuses(key, 1) == [200])


def test_page_reports_missing_data_and_the_metrics_show_no_zeros(start_worker, redis_server):
    worker = start_worker(REDIS_URL=redis_server.url, BRIDGE_RPM=77)
    key = worker.add("laptop")
    worker.generate(key)
    worker.get_report()
    with stop_redis(redis_server):
        assert worker.scrape_metrics().status_code == 503
        for viewer, shows_location in ((ADMIN_KEY, True), (key, False)):
            page = worker.get_page(viewer).text
            assert "Usage cannot be shown" in page
            assert "</b> / 77<" in page
            assert ("Redis at" in page) is shows_location
