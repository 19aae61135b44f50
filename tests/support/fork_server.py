"""Start gunicorn or `gemini-bridge` by forking a process that has done their slow imports.

Each input line requests one process, and each output line is its process id.
"""

import contextlib
import functools
import gc
import importlib
import json
import os
import pkgutil
import signal
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import psutil

_ROOT = Path(__file__).parents[2]
_ENTRY_POINTS = {"gunicorn": "gunicorn.app.wsgiapp:run", "gemini-bridge": "gemini_bridge.cli:main"}
_PRELOADED = (
    "gemini_bridge.cli",
    "gemini_bridge.server.options",
    "gemini_bridge.store.redis",
    "gemini_bridge.team.pricing.price_list",
    "gunicorn.app.wsgiapp",
    "gunicorn.glogging",
)
_lock = threading.Lock()


def fork_program(command, env, stdout_file, stderr_file, exit_code_file=os.devnull):
    """Fork `command` as a process group leader in the project's root, and return its process id.

    `command[0]` is a key of `_ENTRY_POINTS`, or a function's name as "module:function".
    """
    request = json.dumps([command, env, stdout_file, stderr_file, exit_code_file], default=str)
    with _lock:
        server = _get_server()
        print(request, file=server.stdin, flush=True)
        return int(server.stdout.readline())


def run_forked_program(command, env, timeout_seconds=60):
    """Run `command` like `subprocess.run` with `capture_output=True` and `text=True`."""
    with tempfile.TemporaryDirectory() as directory:
        files = [Path(directory, name) for name in ("stdout", "stderr", "exit_code")]
        for file in files:
            file.touch()
        with contextlib.suppress(psutil.NoSuchProcess):
            process = psutil.Process(fork_program(command, env, *files))
            try:
                process.wait(timeout_seconds)
            finally:
                process.kill()
        stdout, stderr, exit_code = (file.read_text() for file in files)
    # An uncaught exception leaves `exit_code` empty.
    return subprocess.CompletedProcess(command, int(exit_code or 1), stdout, stderr)


@functools.cache
def _get_server():
    """Return the fork server, which exits when this process closes its stdin."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-m", __name__], cwd=_ROOT, env={}, **pipes)


def _run_program(command, env, stdout_file, stderr_file, exit_code_file):
    os.setsid()
    print(os.getpid(), flush=True)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for descriptor, file in enumerate([stdout_file, stderr_file], 1):
        os.dup2(os.open(file, os.O_WRONLY | os.O_APPEND), descriptor)
    os.environ.update(env)
    sys.argv = command
    try:
        sys.exit(pkgutil.resolve_name(_ENTRY_POINTS.get(command[0], command[0]))())
    except SystemExit as stop:
        exit_code = 1 if isinstance(stop.code, str) else int(stop.code or 0)
        Path(exit_code_file).write_text(str(exit_code))
        raise


if __name__ == "__main__":
    gc.disable()
    for name in _PRELOADED:
        importlib.import_module(name)
    importlib.import_module("tests.support.compilation_caches").preload_url_rules()
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then reaps exited children.
    for line in sys.stdin:
        if os.fork() == 0:
            _run_program(*json.loads(line))
