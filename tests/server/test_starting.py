"""Starting the server, in each of the ways that the README gives."""

import contextlib
import os
import pty
import re
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from gemini_bridge.server.gthread import SHUTDOWN_RESERVE_SECONDS
from tests.support.bridge import (
    ADMIN_KEY,
    ROOT,
    find_free_port,
    read_aborted_body,
    require_program,
    wait_until,
)
from tests.support.clocks import FastClock
from tests.support.fork_server import fork_program, run_forked_program
from tests.support.upstream import FakeResponse

pytestmark = pytest.mark.system

BIN = Path(sys.executable).parent


def test_key_is_created_once_kept_private_and_omitted_from_logs(start_bridge, tmp_path):
    first = start_bridge(BRIDGE_API_KEY=None, WEB_CONCURRENCY=2)
    file = tmp_path / "state/admin.key"
    key = file.read_text().strip()
    assert file.stat().st_mode & 0o777 == 0o600
    assert [first.generate(key=each).status_code for each in (key, ADMIN_KEY, "")] == [
        200,
        401,
        401,
    ]
    assert key not in first.log
    assert start_bridge(BRIDGE_API_KEY=None).generate(key=key).ok


def test_a_terminal_is_shown_the_key(environment, tmp_path):
    controller, terminal_fd = pty.openpty()
    command = [f"{BIN}/gemini-bridge", "serve", "--bind", "127.0.0.1:0"]
    server = subprocess.Popen(
        command,
        env=environment(BRIDGE_API_KEY=None),
        stdout=terminal_fd,
        cwd=tmp_path,
    )
    os.close(terminal_fd)
    try:
        with os.fdopen(controller) as terminal:
            line = next(line for line in terminal if "export GEMINI_API_KEY" in line)
    finally:
        server.terminate()
        server.wait(30)
    assert (tmp_path / "state/admin.key").read_text().strip() in line


@pytest.mark.parametrize("signal_name", ["SIGTERM", "SIGINT"])
def test_a_booting_worker_receives_the_shutdown_signal(environment, tmp_path, signal_name):
    config, log = tmp_path / "gunicorn.conf.py", tmp_path / "log"
    config.write_text(
        (ROOT / "gunicorn.conf.py").read_text()
        + f"""
def post_fork(server, worker):
    import os, signal, time
    os.kill(server.pid, signal.{signal_name})
    # Continue booting only after the master has forwarded the signal.
    while server.SIG_QUEUE.empty() and not signal.sigpending():
        time.sleep(0.01)
"""
    )
    log.touch()
    command = ["gunicorn", "app:app", "--bind", "127.0.0.1:0", "--config", str(config)]
    process_id = fork_program(command, environment(), log, log)
    try:
        wait_until(lambda: "Shutting down: Master" in log.read_text())
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process_id, signal.SIGKILL)
    assert "Worker exiting" in log.read_text() and "Traceback" not in log.read_text()


def test_the_printed_lines_work_when_pasted(start_bridge):
    bridge = start_bridge(BRIDGE_API_KEY=None)
    blocks = [
        re.sub(r"(?m)^    ", "", block) for block in re.findall(r"(?m)(?:^    .*\n)+", bridge.log)
    ]
    exports, python, curl = (
        next(block for block in blocks if block.startswith(start))
        for start in ("export GOOGLE", "from google", "curl")
    )
    require_program("curl")
    script = f"{exports}{curl}python <<'END'\n{python}END"
    output = subprocess.check_output(
        ["bash", "-ec", script], env={"PATH": bridge.env["PATH"]}, text=True
    )
    assert output.count("Hello from Gemini.") == 2


def test_invalid_settings_fail_startup_with_a_clear_message(environment):
    for settings, message in [
        ({"BRIDGE_RPM": "many"}, "BRIDGE_RPM is 'many'"),
        ({"K_SERVICE": "bridge", "BRIDGE_API_KEY": None}, "BRIDGE_API_KEY is not set"),
        ({"DYNO": "web.1", "BRIDGE_API_KEY": None}, "BRIDGE_API_KEY is not set"),
    ]:
        command = ["gunicorn", "app:app", "--bind", "127.0.0.1:0"]
        finished = run_forked_program(command, environment(**settings))
        assert finished.returncode == 1
        assert message in finished.stderr
        assert "Traceback" not in finished.stderr


def test_port_is_honoured(start_bridge):
    port = find_free_port()
    bridge = start_bridge(command=["gunicorn", "app:app"], PORT=port)
    assert bridge.url.endswith(f":{port}")


def test_the_demo_answers_and_reports_that_it_is_simulated(start_bridge, gemini):
    bridge = start_bridge(command=["python", "-m", "tests.support.demo", "--bind", "127.0.0.1:0"])
    key = subprocess.check_output(["bash", "-c", "echo " + re.search(r'KEY=(".*")', bridge.log)[1]])
    assert "SIMULATED" in bridge.log
    assert "[SIMULATED]" in bridge.generate(key=key.strip()).text
    assert not gemini.received


def test_the_serve_command_works_outside_the_checkout(start_bridge, tmp_path):
    program = os.environ.get("INSTALLED_BRIDGE", "gemini-bridge")
    serve = f"cd '{tmp_path}' && exec '{program}' serve --bind 127.0.0.1:0"
    bridge = start_bridge(command=["sh", "-c", serve], WEB_CONCURRENCY=2)
    assert "Hello from Gemini." in bridge.generate().text
    assert b"Gemini." in bridge.stream().content
    assert bridge.request("GET", "/", None, auth=("admin", ADMIN_KEY)).status_code == 200


@pytest.mark.parametrize("command", [None, ["gemini-bridge", "serve", "--bind", "127.0.0.1:0"]])
def test_sighup_loads_a_valid_config_file_and_survives_an_invalid_one(
    start_bridge, tmp_path, command
):
    bridge = start_bridge(command=command)
    assert bridge.generate(model="fast").status_code == 404
    (tmp_path / "bridge.toml").write_text('[[routes]]\nmatch = "fast"\nto = ["gemini/gemini-x"]')
    bridge.process.send_signal(signal.SIGHUP)
    wait_until(lambda: bridge.generate(model="fast").ok)

    (tmp_path / "bridge.toml").write_text("[[routs]]")
    bridge.process.send_signal(signal.SIGHUP)
    wait_until(lambda: "The old settings stay in force" in bridge.log)
    assert bridge.generate(model="fast").ok


def has_queued_request(bridge):
    return 'waiting_calls{backend="gemini"} 1' in bridge.request("GET", "/metrics").text


def test_reload_fails_no_queued_request(start_bridge):
    bridge = start_bridge(clock=FastClock(20), BRIDGE_RPM=1)
    bridge.generate()
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(bridge.generate)
        wait_until(lambda: has_queued_request(bridge) or waiting.done())
        bridge.process.send_signal(signal.SIGHUP)
        assert "Hello from Gemini." in waiting.result().text
    wait_until(lambda: bridge.log.count("Booting worker") == 2)


# A shutdown aborts requests at once.
NO_GRACE = f"--graceful-timeout {SHUTDOWN_RESERVE_SECONDS}"


def get_worker_pids(bridge):
    return [int(pid) for pid in re.findall(r"Booting worker with pid: (\d+)", bridge.log)]


def test_a_reload_lets_requests_run_past_the_graceful_timeout(start_bridge, gemini):
    bridge = start_bridge(
        '[backends.gemini.limits."*"]\nconcurrency = 1', GUNICORN_CMD_ARGS=NO_GRACE
    )
    release = threading.Event()
    gemini.model = lambda _: "Done." if release.wait(30) else ""
    with ThreadPoolExecutor() as pool:
        replies = [pool.submit(bridge.generate) for _ in range(2)]
        wait_until(lambda: gemini.received and has_queued_request(bridge))
        bridge.process.send_signal(signal.SIGHUP)
        wait_until(lambda: len(get_worker_pids(bridge)) == 2)
        # The old worker accepts nothing, so it must not count as a replacement for this one.
        os.kill(get_worker_pids(bridge)[1], signal.SIGKILL)
        assert bridge.request("GET", "/healthz", timeout=20).ok
        release.set()
        assert ["Done." in reply.result().text for reply in replies] == [True, True]
    assert len(gemini.received) == 2
    wait_until(lambda: len(bridge.process.children()) == 1)


@pytest.mark.parametrize("reloads_first", [False, True])
def test_a_shutdown_ends_unfinished_requests_with_an_error(start_bridge, gemini, reloads_first):
    bridge = start_bridge(GUNICORN_CMD_ARGS=NO_GRACE)
    first_frame = b'data: {"candidates":[{"content":{"parts":[{"text":"Hi"}]}}]}\n\n'
    gemini.script.extend([FakeResponse(chunks=[first_frame, 60]), FakeResponse(delay=60)])
    with ThreadPoolExecutor() as pool, bridge.stream() as stream:
        unary = pool.submit(bridge.generate)
        wait_until(lambda: len(gemini.received) == 2)
        if reloads_first:
            bridge.process.send_signal(signal.SIGHUP)
            wait_until(lambda: len(get_worker_pids(bridge)) == 2)
        bridge.stop()
        assert (unary.result().status_code, unary.result().headers["Retry-After"]) == (503, "1")
        assert b"The bridge is restarting" in read_aborted_body(stream)
    assert bridge.run_command("calls", "--json").stdout.count('"reason":"RESTARTING"') == 2


def test_cloud_run_needs_an_admin_key_and_redis(run, redis_server, tmp_path):
    for arguments, overrides, expected in [
        (["check"], {"BRIDGE_API_KEY": None}, "BRIDGE_API_KEY is not set. On Cloud Run"),
        (["keys", "add", "laptop"], {}, "Members need Redis here. On Cloud Run"),
        (["backup", str(tmp_path / "backup.json")], {}, "REDIS_URL"),
    ]:
        for variable in ("K_SERVICE", "CLOUD_RUN_JOB"):
            result = run(*arguments, **overrides, **{variable: "bridge"})
            assert result.exit_code == 1 and expected in result.stderr
    assert run("keys", "add", "a", K_SERVICE="bridge", REDIS_URL=redis_server.url).exit_code == 0


def test_orphaned_workers_finish_their_requests_and_release_the_port(start_bridge, gemini):
    command = ["gunicorn", "app:app", "--bind", f"127.0.0.1:{(port := find_free_port())}"]
    bridge, release = start_bridge(command=command), threading.Event()
    gemini.model = lambda _: "Done." if release.wait(30) else ""

    def is_port_free():
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return True

    with ThreadPoolExecutor() as pool:
        running = pool.submit(bridge.generate)
        wait_until(lambda: gemini.received)
        bridge.process.kill()
        wait_until(is_port_free)
        release.set()
        assert "Done." in running.result().text


def test_a_keys_count_survives_a_change_of_its_backends_name(start_bridge):
    first = start_bridge(BRIDGE_RPD=1)
    assert first.generate().ok
    first.stop()
    renamed = start_bridge('[backends.team]\nkind = "gemini"', BRIDGE_RPD=1)
    assert renamed.generate().status_code == 429
