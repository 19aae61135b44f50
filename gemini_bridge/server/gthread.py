"""gunicorn's threaded worker, adjusted for many long requests and for low latency on short ones."""

import contextlib
import functools
import math
import mmap
import os
import select
import signal
import socket
import struct
import time
from concurrent.futures import Future
from types import FrameType
from typing import Any

from gunicorn import util
from gunicorn.http.errors import ParseException
from gunicorn.workers.gthread import TConn, ThreadWorker

from gemini_bridge.core.context import generate_id
from gemini_bridge.core.errors import ApiError
from gemini_bridge.server import runtime
from gemini_bridge.server.runtime import ElasticPool, enable_batch_scheduling
from gemini_bridge.web import encoders
from gemini_bridge.web.logs import report_unexpected_error
from gemini_bridge.web.service import Service

_AGE = struct.Struct("q")


@functools.cache
def get_shared_memory() -> mmap.mmap:
    """Return the mapping that a master shares with its workers. Call it first before the fork."""
    return mmap.mmap(-1, _AGE.size)


def record_reload(newest_worker_age: int) -> None:
    _AGE.pack_into(get_shared_memory(), 0, newest_worker_age)


def record_shutdown() -> None:
    """Make `is_replaced` false, so that workers left from a reload shut down like the others."""
    _AGE.pack_into(get_shared_memory(), 0, 0)


def is_replaced(worker_age: int) -> bool:
    return bool(worker_age <= _AGE.unpack_from(get_shared_memory())[0])


# A thread waits this long for its connection's next request before it returns the connection.
# The round trip through the main loop costs a busy client a sixth of each small request.
NEXT_REQUEST_MS = 50
# The end of `graceful_timeout` is for aborting requests, and then for storing usage.
SHUTDOWN_RESERVE_SECONDS = 4
ABORT_SECONDS = 1.25
_SHUTDOWN_POLL_SECONDS = 0.1
_SHUTDOWN_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGQUIT)


def _unblock_shutdown_signals() -> None:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _SHUTDOWN_SIGNALS)


os.register_at_fork(after_in_parent=_unblock_shutdown_signals)


class Worker(ThreadWorker):
    # The monotonic time at which requests in progress are aborted.
    _abort_at = math.inf

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """Block the shutdown signals. The master calls this just before it forks the worker.

        Until `init_signals`, the worker has the master's handlers, which would discard them.
        """
        super().__init__(*args, **kwargs)
        signal.pthread_sigmask(signal.SIG_BLOCK, _SHUTDOWN_SIGNALS)

    def init_signals(self) -> None:
        super().init_signals()
        _unblock_shutdown_signals()

    @property
    def service(self) -> Service:
        service: Service = self.wsgi.service  # type: ignore[attr-defined]
        return service

    def get_thread_pool(self) -> Any:
        self._pool = ElasticPool(self.cfg.threads, runtime.release_memory)
        return self._pool

    def handle(self, conn: TConn) -> Any:
        if not conn.initialized:
            _set_socket_timeouts(conn.sock, self.service.settings.client_timeout)
        while (keep_alive := super().handle(conn)) is True and self._wait_for_next_request(conn):
            pass
        if keep_alive is False and conn.sock.fileno() >= 0:
            # gunicorn waits for the client to close on its main loop, which blocks all requests.
            # Its default 64 KB drain would reset a rejected upload, which a proxy reports instead.
            util.close_graceful(conn.sock, timeout=5.0, max_drain=2**31)
        return keep_alive

    def handle_request(self, req: Any, conn: TConn) -> bool:
        try:
            return super().handle_request(req, conn)
        except BlockingIOError:  # The client stopped reading, which needs no traceback.
            return False
        finally:
            self._pool.release_memory_if_due()

    def _wait_for_next_request(self, conn: TConn) -> bool:
        if self._pool.load * 2 > self.cfg.threads or not self.alive:
            return False
        poller = select.poll()
        poller.register(conn.sock, select.POLLIN)
        return bool(poller.poll(NEXT_REQUEST_MS))

    def finish_request(self, conn: TConn, fs: Future[Any]) -> None:
        if conn.sock.fileno() < 0:
            self.nr_conns -= 1
        else:
            super().finish_request(conn, fs)

    def handle_error(self, req: Any, client: socket.socket, addr: Any, exc: Any) -> None:
        """Send a JSON error. gunicorn would send HTML and log a line that may contain a key."""
        if isinstance(exc, ParseException):
            error = ApiError(400, f"The request is not valid HTTP: {type(exc).__name__}.")
            self.log.warning(error.message)
        else:
            error = report_unexpected_error(generate_id(), exc)
        body = encoders.UNARY.encode_error(error)
        head = (
            f"HTTP/1.1 {error.code} {error.status}\r\nConnection: close\r\n"
            f"Content-Type: {encoders.JSON_CONTENT_TYPE}\r\nContent-Length: {len(body)}\r\n\r\n"
        )
        with contextlib.suppress(OSError):
            client.sendall(head.encode() + body)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        super().handle_exit(sig, frame)
        self._begin_shutdown()

    def wait_for_and_dispatch_events(self, timeout: float | None) -> None:
        """Enforce the shutdown deadline, in place of gunicorn, which would close the sockets."""
        if not self.alive:
            timeout = _SHUTDOWN_POLL_SECONDS
            self._begin_shutdown()
            if (now := time.monotonic()) >= self._abort_at and not self.service.is_aborting:
                # `ABORT_SECONDS` counts from here, even if the worker stalled past its deadline.
                self.service.is_aborting, self._abort_at = True, now
            if now >= self._abort_at + ABORT_SECONDS:
                self.nr_conns = 0  # This ends gunicorn's loop.
        super().wait_for_and_dispatch_events(timeout)

    def _begin_shutdown(self) -> None:
        """Set `_abort_at` and reject queued requests, unless a reload has replaced this worker.

        A replaced worker has no deadline, since new workers are accepting the new requests.
        """
        if self._abort_at == math.inf and not is_replaced(self.age):
            record_shutdown()
            with contextlib.suppress(AttributeError):  # The application may not be running yet.
                self._abort_at = time.monotonic() + self._grace_seconds
                self.service.start_draining()

    def is_parent_alive(self) -> bool:
        """If the master has exited, finish the requests but release the port for a new server."""
        if super().is_parent_alive():
            return True
        self.alive = False
        self.set_accept_enabled(False)
        for listener in self.sockets:
            listener.close()
        return False

    def run(self) -> None:
        enable_batch_scheduling()
        self.service.team.start()
        # gunicorn kills a worker after `graceful_timeout`. Stop earlier, to store the usage.
        self._grace_seconds = max(self.cfg.graceful_timeout - SHUTDOWN_RESERVE_SECONDS, 0)
        self.cfg.set("graceful_timeout", 2**31)
        try:
            super().run()
        finally:
            self.service.close()


def _set_socket_timeouts(client: socket.socket, seconds: float) -> None:
    """Time out reads and writes on `client` after `seconds`. The socket stays blocking."""
    timeval = struct.pack("ll", int(seconds), int(seconds % 1 * 1e6))
    with contextlib.suppress(OSError):
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, timeval)
        client.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, timeval)
