"""Shared fixtures. Every upstream is on loopback, so no test can reach a real model."""

import contextlib
import functools
import gc
import os
import random
import time

import pytest
import trustme
from click.testing import CliRunner

from gemini_bridge import GeminiInterface
from gemini_bridge.cli import main
from gemini_bridge.config import load_settings
from gemini_bridge.ratelimit.window import get_next_midnight
from gemini_bridge.store import periodic
from tests.support.bridge import Bridge, build_bridge_environment
from tests.support.clocks import SimulatedClock
from tests.support.compilation_caches import enable_compilation_caches
from tests.support.gemini import FakeGemini
from tests.support.quota import QuotaGemini
from tests.support.redis_server import RedisServer
from tests.support.vertex import FakeVertex
from tests.support.worker import Worker


def pytest_configure():
    enable_compilation_caches()


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Disable GC during collection, then freeze the million objects that SDK imports create."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(20_000)  # At the default of 700, collections take 6% of the CPU time.
        gc.enable()


@pytest.fixture(scope="module", autouse=True)
def freeze_surviving_objects():
    """Exclude what earlier modules left, such as lazy imports, from later garbage collections."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def minimal_ca_bundle(tmp_path_factory):
    """Replace the public CA bundle, which each SDK client would spend 30 to 100 ms loading."""
    file = tmp_path_factory.mktemp("ca") / "bundle.pem"
    trustme.CA().cert_pem.write_to_path(file)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("SSL_CERT_FILE", str(file))
        yield


@pytest.fixture(autouse=True)
def no_real_keys(monkeypatch):
    for name in list(os.environ):
        if name.startswith(
            ("GEMINI_", "GOOGLE_", "BRIDGE_", "OPENAI_", "ANTHROPIC_", "REDIS_", "OTEL_")
        ):
            monkeypatch.delenv(name)


@pytest.fixture(autouse=True)
def wait_for_imminent_daily_reset():
    """Start no test just before midnight Pacific time, when limits on the real clock reset."""
    now = time.time()
    if (remaining_seconds := get_next_midnight(now) - now) < 30:
        time.sleep(remaining_seconds)


@pytest.fixture(autouse=True)
def same_jitter():
    """Seed `random`, so that retry jitter is deterministic."""
    random.seed(0)


@pytest.fixture
def gemini():
    with FakeGemini() as upstream:
        yield upstream


@pytest.fixture
def vertex():
    with FakeVertex() as upstream:
        yield upstream


@pytest.fixture
def redis_server(tmp_path):
    server = RedisServer(tmp_path)
    yield server
    server.stop()


@pytest.fixture
def environment(tmp_path, gemini):
    """`environment(toml, NAME=value)` returns the variables for a bridge that uses `gemini`."""
    return functools.partial(build_bridge_environment, tmp_path, gemini)


@pytest.fixture
def start_bridge(tmp_path, environment):
    """`start_bridge(toml, clock=None, command=None, NAME=value)` starts gunicorn."""
    bridges = []

    def start(config="", clock=None, command=None, **overrides):
        bridges.append(Bridge(tmp_path, environment(config, **overrides), clock, command))
        return bridges[-1]

    yield start
    for bridge in bridges:
        bridge.kill()


@pytest.fixture(scope="module")
def start_shared_bridge(tmp_path_factory):
    """`start_shared_bridge(upstream, toml, clock=None, NAME=value)` is for a whole module."""
    with contextlib.ExitStack() as bridges:

        def start(upstream, config="", clock=None, **overrides):
            directory = tmp_path_factory.mktemp("bridge")
            variables = build_bridge_environment(directory, upstream, config, **overrides)
            return bridges.enter_context(Bridge(directory, variables, clock))

        yield start


@pytest.fixture
def bridge(start_bridge):
    return start_bridge()


@pytest.fixture
def make_interface(environment, gemini):
    """`make_interface(toml, clock=None, NAME=value)` builds an in-process engine.

    `clock` defaults to a `SimulatedClock`, and `gemini` timestamps requests with the same clock.
    """
    interfaces = []

    def build_interface(config="", clock=None, **overrides):
        gemini.clock = clock or SimulatedClock()
        settings = load_settings(environ=environment(config, **overrides))
        interfaces.append(GeminiInterface(settings=settings, clock=gemini.clock))
        return interfaces[-1]

    yield build_interface
    for interface in interfaces:
        interface.close()


@pytest.fixture(params=["sqlite", "redis"])
def store_settings(request):
    """Parametrise a test over SQLite and Redis."""
    if request.param == "sqlite":
        return {}
    return {"REDIS_URL": request.getfixturevalue("redis_server").url}


@pytest.fixture
def start_worker(request, environment, monkeypatch):
    monkeypatch.setattr(periodic, "INTERVAL_SCALE", 0.02)
    is_parametrised = "store_settings" in request.fixturenames
    store = request.getfixturevalue("store_settings") if is_parametrised else {}
    clock = SimulatedClock()
    with contextlib.ExitStack() as workers:

        def start(config="", **overrides):
            worker = Worker(environment(config, **store | overrides), clock)
            workers.callback(worker.service.close)
            return worker

        yield start


@pytest.fixture
def worker(start_worker):
    return start_worker()


@pytest.fixture
def run(environment):
    """`run(*arguments, config="", NAME=value)` invokes the CLI in this process."""

    def invoke_cli(*arguments, config="", **overrides):
        variables = environment(config, **overrides)
        return CliRunner().invoke(main, arguments, env=variables, catch_exceptions=False)

    return invoke_cli


@pytest.fixture
def paid():
    with QuotaGemini(key="paid-project-key-0002") as upstream:
        yield upstream


@pytest.fixture
def two_projects(make_interface, paid):
    """Return a factory for an engine with two backends: "free" (`gemini`), then "paid"."""

    def build_interface(extra_config="", **env):
        config = f'[backends.free]\n[backends.paid]\nbase_url="{paid.url}"\napi_key_env="PAID"\n'
        interface = make_interface(config + extra_config, PAID=paid.key, **env)
        paid.clock = interface.clock
        return interface

    return build_interface
