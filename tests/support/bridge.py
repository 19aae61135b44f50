"""The bridge under real gunicorn."""

import contextlib
import os
import re
import shutil
import signal
import socket
import sys
import time
from pathlib import Path

import psutil
import pytest
import requests

from tests.support.fork_server import fork_program, run_forked_program
from tests.support.gemini import HELLO, KEY

ROOT = Path(__file__).parents[2]
ADMIN_KEY = "bridge-admin-key-0001"
MODEL = "gemini-3.5-flash"


def wait_until(predicate, timeout_seconds=15.0):
    """Poll `predicate` and return its first truthy value. Fail after `timeout_seconds`."""
    started = time.monotonic()
    while not (value := predicate()):
        elapsed = time.monotonic() - started
        assert elapsed < timeout_seconds, (
            f"predicate was still false after {timeout_seconds} seconds"
        )
        time.sleep(min(0.002 + elapsed / 10, 0.1))
    return value


def read_aborted_body(response):
    """Return the bytes that `response` streamed, and assert that its connection was aborted."""
    received = []
    with pytest.raises(requests.exceptions.ChunkedEncodingError):
        for chunk in response.iter_content(None):
            received.append(chunk)
    return b"".join(received)


def find_free_port():
    """Return a port that refuses connections, and that a server with `SO_REUSEADDR` can bind.

    A connection is left in TIME_WAIT on it, so Linux assigns it to no other socket for 60 seconds.
    """
    with socket.create_server(("127.0.0.1", 0)) as listener:
        with socket.create_connection(address := listener.getsockname()):
            listener.accept()[0].close()
        return address[1]


def require_program(program):
    """Return the path of `program`. If it is missing, skip the test, or fail it in CI."""
    if found := shutil.which(program, path=f"{os.environ['PATH']}{os.pathsep}/usr/sbin"):
        return found
    return (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{program} is not installed")


def require_agent(name):
    """Return the path of the agent that `make tools` pinned, never the developer's own copy."""
    require_program("node")
    return require_program(str(ROOT / ".tools/node_modules/.bin" / name))


def require_node_modules():
    """Return the directory of the JavaScript SDKs that `make tools` installs."""
    return Path(require_agent("gemini")).parents[1]


def build_bridge_environment(directory, gemini, config="", **overrides):
    """Return the environment for a bridge that uses `gemini` and stores files in `directory`."""
    (directory / "bridge.toml").write_text(config)
    variables = {
        "GEMINI_API_KEY": KEY,
        "BRIDGE_API_KEY": ADMIN_KEY,
        "BRIDGE_GEMINI_URL": gemini.url,
        "BRIDGE_STATE_DIR": directory / "state",
        "BRIDGE_CONFIG": directory / "bridge.toml",
        "WEB_CONCURRENCY": 1,
    } | overrides
    return {name: str(value) for name, value in variables.items() if value is not None}


class Bridge:
    """A gunicorn process whose only environment is `env`. A `FastClock` shortens its waits.

    Pass a command to test startup itself. Otherwise it forks from a process with preloaded imports.
    """

    def __init__(self, directory, env, clock=None, command=None):
        self.env = {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "HOME": str(directory),
            **{name: str(value) for name, value in env.items() if value is not None},
        }
        if clock:
            self.env["TEST_CLOCK"] = f"{clock.speed} {clock.origin}"
        app = "tests.support.fast_app:app" if clock else "app:app"
        self.log_file = directory / f"bridge-{time.monotonic_ns()}.log"
        with self.log_file.open("w") as log:
            if command:
                self.process = psutil.Popen(
                    command, cwd=ROOT, env=self.env, stdout=log, stderr=log, start_new_session=True
                )
            else:
                command = ["gunicorn", app, "--bind", "127.0.0.1:0"]
                self.process = psutil.Process(fork_program(command, self.env, log.name, log.name))
        try:
            self.url = wait_until(self._read_url, timeout_seconds=60)
            requests.get(f"{self.url}/healthz", timeout=30).raise_for_status()
        except BaseException:
            self.kill()
            raise

    def _read_url(self):
        assert self.process.is_running() and self.process.status() != psutil.STATUS_ZOMBIE, self.log
        return (found := re.search(r"is serving at (\S+)\n", self.log)) and found[1]

    @property
    def log(self):
        return self.log_file.read_text()

    def request(self, method, path, key=ADMIN_KEY, headers=None, timeout=60, **options):
        headers = {"x-goog-api-key": key, **(headers or {})}
        return requests.request(
            method, self.url + path, headers=headers, timeout=timeout, **options
        )

    def generate(self, body=HELLO, model=MODEL, action="generateContent", **options):
        content = {"json": body} if isinstance(body, dict) else {"data": body}
        return self.request("POST", f"/v1beta/models/{model}:{action}", **content, **options)

    def stream(self, body=HELLO, model=MODEL, **options):
        return self.generate(body, model, "streamGenerateContent?alt=sse", stream=True, **options)

    def create_sdk_client(self, key=ADMIN_KEY, **http_options):
        from google import genai

        return genai.Client(api_key=key, http_options={"base_url": self.url, **http_options})

    def create_openai_client(self):
        import openai

        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=ADMIN_KEY, max_retries=0)

    def run_command(self, *arguments):
        """Run `gemini-bridge` with this bridge's settings."""
        return run_forked_program(["gemini-bridge", *arguments], self.env)

    def wait_until_stored(self, text):
        """Wait until a record of the store contains `text`."""
        wait_until(lambda: text in self.run_command("backup", "-").stdout)

    def stop(self):
        """Send SIGTERM and wait for the graceful shutdown."""
        self.process.terminate()
        self.process.wait(30)

    def kill(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
