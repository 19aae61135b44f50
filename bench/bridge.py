"""The bridge under gunicorn, with one backend of each kind that points at the same upstream."""

import subprocess
import sys
import tempfile
from pathlib import Path

from bench import bodies
from bench.servers import ROOT, Server
from tests.support.bridge import ADMIN_KEY, find_free_port
from tests.support.fork_server import run_forked_program
from tests.support.gemini import KEY

_BIN = Path(sys.executable).parent
_CONFIG = """
[backends.google]
base_url = "{url}"
[backends.google.limits]
{limits}
[backends.local]
kind = "openai"
base_url = "{url}/v1"
[backends.claude]
kind = "anthropic"
base_url = "{url}"
api_key_env = "GEMINI_API_KEY"
[[routes]]
match = "{openai}"
to = "local"
[[routes]]
match = "{anthropic}"
to = "claude"
[[routes]]
match = "*"
to = "google"
"""
LIVE_CONFIG = """
[backends.gemini]
base_url = "{url}"
[backends.live]
base_url = "{live_url}"
[[routes]]
match = "{model}"
to = "live"
[[routes]]
match = "*"
to = "gemini"
"""


def build_config(upstream, limits=None):
    return _CONFIG.format(
        url=upstream.base_url,
        limits="\n".join(f"{name} = {value}" for name, value in (limits or {}).items()),
        openai=bodies.OPENAI,
        anthropic=bodies.ANTHROPIC,
    )


class Bridge(Server):
    """`limits` configures the Gemini backend, and `config` replaces the whole configuration.

    `headers` authenticates as a non-admin member.
    """

    def __init__(self, directory, upstream, limits=None, cores=None, config=None, **env):
        directory, port = Path(tempfile.mkdtemp(prefix="bridge-", dir=directory)), find_free_port()
        (directory / "bridge.toml").write_text(config or build_config(upstream, limits))
        self.state_dir = directory / "state"
        env = {
            "GEMINI_API_KEY": KEY,
            "BRIDGE_API_KEY": ADMIN_KEY,
            "BRIDGE_CONFIG": directory / "bridge.toml",
            "BRIDGE_STATE_DIR": self.state_dir,
        } | env
        self.env = {name: str(value) for name, value in env.items()}
        self.headers = self.add_member("nightly-job")
        command = [_BIN / "gunicorn", "app:app", "--bind", f"127.0.0.1:{port}"]
        super().__init__(command, directory, port, env, cores, ready_path="/healthz", cwd=ROOT)

    def run_command(self, *arguments, forked=False):
        """Run `gemini-bridge`. `forked` skips its imports, so do not use it to time a command."""
        if forked:
            process = run_forked_program(["gemini-bridge", *arguments], self.env)
        else:
            command = [_BIN / "gemini-bridge", *arguments]
            process = subprocess.run(command, env=self.env, capture_output=True, text=True)
        if process.returncode:
            raise RuntimeError(f"gemini-bridge {' '.join(arguments)} failed: {process.stderr}")
        return process.stdout.strip()

    def add_member(self, name, *options):
        return {"x-goog-api-key": self.run_command("keys", "add", name, *options, forked=True)}
