"""Other gateways, installed outside the project's environment and started on loopback.

`python -m bench.peers` installs them ahead of time. BENCH_CACHE names another directory.
"""

import fcntl
import json
import os
import subprocess
import sys
from pathlib import Path

import platformdirs

from bench.servers import Server
from tests.support.bridge import find_free_port

LITELLM_VERSION = "1.116.0"
PORTKEY_VERSION = "1.15.2"
TENSORZERO_VERSION = "2026.6.0"
LITELLM_KEY = "sk-bench-litellm-0001"

CACHE = Path(os.environ.get("BENCH_CACHE") or platformdirs.user_cache_path("gemini-bridge-bench"))

# The requirements of `litellm[proxy]`, without LiteLLM's add-ons: enterprise features, database
# migrations and an opt-in forwarder. They are unused here, and an index may lack their pinned
# releases.
_LIST_PROXY_REQUIREMENTS = """
import importlib.metadata, pathlib, re, sys
needs = [n for n in importlib.metadata.requires("litellm") if not n.startswith("litellm")]
found = [re.fullmatch(r"(.*?)(?: ;| and) extra == 'proxy'", need) for need in needs]
pathlib.Path(sys.argv[1]).write_text("\\n".join(each[1] for each in found if each))
"""

# Portkey has no bind address option, and would listen on every interface.
_LOOPBACK_ONLY = """
const { Server } = require("node:net");
const listen = Server.prototype.listen;
Server.prototype.listen = function (port, ...rest) {
  return listen.call(this, port, "127.0.0.1", ...rest.filter((each) => each instanceof Function));
};
"""

# The wheel has no command for its gateway. This one picks its own port, on loopback.
_RUN_TENSORZERO = """
import signal, sys
from tensorzero.tensorzero import _start_http_gateway
gateway = _start_http_gateway(
    config_file=sys.argv[1], clickhouse_url=None, postgres_url=None, valkey_url=None,
    async_setup=False,
)
print("Listening at", gateway.base_url, flush=True)
signal.pause()
"""
_TENSORZERO_CONFIG = """
[gateway]
disable_pseudonymous_usage_analytics = true
observability.enabled = false
[models.{model}]
routing = ["upstream"]
[models.{model}.providers.upstream]
type = "openai"
model_name = "{model}"
api_base = "{base_url}"
api_key_location = "env::UPSTREAM_KEY"
"""


def install_litellm():
    directory = CACHE / f"litellm-{LITELLM_VERSION}"
    pip = _build_pip_command(directory)
    return _install_once(
        directory,
        [sys.executable, "-m", "venv", directory],
        [*pip, "install", "--no-deps", f"litellm=={LITELLM_VERSION}"],
        [directory / "bin/python", "-c", _LIST_PROXY_REQUIREMENTS, directory / "proxy.txt"],
        [*pip, "install", f"litellm=={LITELLM_VERSION}", "--requirement", directory / "proxy.txt"],
        [*pip, "install", "google-auth"],  # For Vertex AI.
    )


def install_portkey():
    directory = CACHE / f"portkey-{PORTKEY_VERSION}"
    quiet = ["--ignore-scripts", "--no-audit", "--no-fund", "--no-update-notifier", "--silent"]
    package = f"@portkey-ai/gateway@{PORTKEY_VERSION}"
    return _install_once(directory, ["npm", "install", "--prefix", directory, *quiet, package])


def install_tensorzero():
    directory = CACHE / f"tensorzero-{TENSORZERO_VERSION}"
    command = [*_build_pip_command(directory), "install", f"tensorzero=={TENSORZERO_VERSION}"]
    return _install_once(directory, [sys.executable, "-m", "venv", directory], command)


def _build_pip_command(directory):
    return [directory / "bin/python", "-m", "pip", "--disable-pip-version-check", "--quiet"]


def _install_once(directory, *commands):
    directory.mkdir(parents=True, exist_ok=True)
    with (directory / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (directory / "installed").exists():
            print(f"Installing {directory}", file=sys.stderr)
            for command in commands:
                subprocess.run(command, check=True, stdout=sys.stderr)
            (directory / "installed").touch()
    return directory


def start_litellm(directory, config, env=None, cores=None):
    """Start LiteLLM's proxy with one worker. `config` is its configuration file as a dict.

    Clients send `LITELLM_KEY`. The result is a context manager that stops the server.
    """
    program, port = install_litellm() / "bin/litellm", find_free_port()
    config_file = directory / f"litellm-{port}.yaml"
    settings = {"telemetry": False, **config.get("litellm_settings", {})}
    config_file.write_text(json.dumps(config | {"litellm_settings": settings}))  # JSON is YAML.
    env = {
        "LITELLM_MASTER_KEY": LITELLM_KEY,
        "LITELLM_MODE": "PRODUCTION",
        "LITELLM_LOG": "ERROR",
        # Without these it fetches tables from the internet as it starts.
        "LITELLM_LOCAL_MODEL_COST_MAP": "True",
        "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
        "LITELLM_LOCAL_BLOG_POSTS": "True",
        "LITELLM_TELEMETRY": "False",
        "HF_HUB_OFFLINE": "1",
        "DO_NOT_TRACK": "1",
        **(env or {}),
    }
    command = [program, "--config", config_file, "--host", "127.0.0.1", "--port", port]
    return Server(command, directory, port, env, cores, ready_path="/health/liveliness")


def start_portkey(directory, cores=None):
    """Start Portkey's gateway. Requests configure it with `build_portkey_headers`."""
    program = install_portkey() / "node_modules/@portkey-ai/gateway/build/start-server.js"
    port, preload = find_free_port(), directory / "loopback-only.cjs"
    preload.write_text(_LOOPBACK_ONLY)
    command = ["node", "--require", preload, program, f"--port={port}", "--headless"]
    env = {"NODE_ENV": "production", "DO_NOT_TRACK": "1"}
    return Server(command, directory, port, env, cores)


def build_portkey_headers(provider, base_url, key):
    return {
        "Authorization": f"Bearer {key}",
        "x-portkey-provider": provider,
        "x-portkey-custom-host": base_url,
    }


def start_tensorzero(directory, model, base_url, key, cores=None):
    """Start TensorZero's gateway, with one OpenAI-compatible model and no database."""
    config_file = directory / "tensorzero.toml"
    config_file.write_text(_TENSORZERO_CONFIG.format(model=model, base_url=base_url))
    command = [install_tensorzero() / "bin/python", "-c", _RUN_TENSORZERO, config_file]
    env = {"UPSTREAM_KEY": key, "TENSORZERO_DISABLE_PSEUDONYMOUS_USAGE_ANALYTICS": "1"}
    return Server(command, directory, None, env, cores)


INSTALLERS = {
    "litellm": install_litellm,
    "portkey": install_portkey,
    "tensorzero": install_tensorzero,
}

if __name__ == "__main__":
    for install in INSTALLERS.values():
        print(install())
