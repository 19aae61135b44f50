"""A loopback server as a process group, with its CPU and memory usage."""

import contextlib
import http.client
import os
import re
import signal
import socket
import subprocess
import time
from functools import partial
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[1]
MB = 2**20


def _read_size_mb(file_name, field, process):
    """Return the size `field` in the /proc file `file_name` of `process`, or 0 if it has exited."""
    with contextlib.suppress(OSError, IndexError):
        text = Path(f"/proc/{process.pid}/{file_name}").read_text()
        return int(text.partition(f"{field}:")[2].split()[0]) / 1024
    return 0.0


class Server:
    """Run `command` in `directory` and wait until `GET ready_path` returns 200 on `port`.

    The environment is only `env`, PATH and HOME, so no real key or proxy setting is inherited.
    `cores` sets the CPU affinity (Linux only). If `port` is `None`, wait for a URL in the log.
    """

    def __init__(self, command, directory, port, env=None, cores=None, ready_path="/", cwd=None):
        self.port = port
        self.env = {"PATH": os.environ["PATH"], "HOME": directory, **(env or {})}
        self.env = {name: str(value) for name, value in self.env.items()}
        self.log_file = directory / f"server-{port or time.monotonic_ns()}.log"
        started = time.monotonic()
        with self.log_file.open("w") as log:
            self.process = self._start_process(pin_to_cores(command, cores), cwd or directory, log)
        try:
            while not (self._is_ready(ready_path) if port else self._read_port_from_log()):
                if self.process.poll() is not None or time.monotonic() - started > 300:
                    raise RuntimeError(f"{command[0]} did not start:\n{self.log[-3000:]}")
                time.sleep(0.01)
        except BaseException:
            self.stop()
            raise
        self.seconds_to_ready = time.monotonic() - started

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def _start_process(self, command, cwd, log):
        streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        return subprocess.Popen(command, cwd=cwd, env=self.env, start_new_session=True, **streams)

    def _read_port_from_log(self):
        match = re.search(r"http://127\.0\.0\.1:(\d+)/", self.log)
        self.port = match and int(match[1])
        return bool(match)

    def _is_ready(self, path):
        try:
            with socket.create_connection(("127.0.0.1", self.port), timeout=60) as probe:
                probe.sendall(f"GET {path} HTTP/1.0\r\nHost: 127.0.0.1\r\n\r\n".encode())
                return probe.recv(64)[8:13] == b" 200 "
        except OSError:
            return False

    def connect(self, timeout=120):
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=timeout)

    def get(self, path, headers=None):
        with contextlib.closing(self.connect()) as connection:
            connection.request("GET", path, headers=headers or {})
            response = connection.getresponse()
            if response.status != 200:
                raise RuntimeError(f"GET {path}: {response.status} {response.read()[:300]!r}")
            return response.read()

    @property
    def log(self):
        return self.log_file.read_text(errors="replace")

    def list_processes(self):
        """Return the root process, followed by its descendants."""
        root = psutil.Process(self.process.pid)
        return [root, *root.children(recursive=True)]

    def map_processes(self, measure, processes=None):
        """Return `measure(process)` for each running process in `processes`, by default all."""
        values = []
        for process in processes or self.list_processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                values.append(measure(process))
        return values

    def get_cpu_seconds(self):
        return sum(self.map_processes(lambda process: sum(process.cpu_times()[:2])))

    def get_peak_rss_mb(self, processes=None):
        """Return the largest process's peak RSS, from the kernel: sampling could miss the peak."""
        return max(self.map_processes(partial(_read_size_mb, "status", "VmHWM"), processes))

    def get_anonymous_pss_mb(self):
        """Return the total PSS without file pages, whose share varies with unrelated processes."""
        return sum(self.map_processes(partial(_read_size_mb, "smaps_rollup", "Pss_Anon")))

    def get_pss_mb(self, processes=None):
        """Return the total PSS of all processes, in which a shared page counts once."""
        sizes = self.map_processes(lambda process: process.memory_full_info().pss, processes)
        return sum(sizes) / MB

    def stop(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()


def pin_to_cores(command, cores):
    prefix = ["taskset", "--cpu-list", ",".join(map(str, cores))] if cores else []
    return [*prefix, *map(str, command)]
