"""The engine's end of the socket to its client, which carries results, heartbeats and log records."""

import logging
import socket
import threading
import time
from contextlib import suppress
from logging.handlers import QueueHandler
from queue import SimpleQueue

from longreach_engine.messages import HEARTBEAT_SECONDS, Heartbeat
from longreach_engine.system import ipc

_MAX_STEP_SECONDS = 300  # beyond ten times `step_time`; a step that takes longer is taken for a hang


class ClientConnection:
    """Any thread may send."""

    def __init__(self, client: socket.socket) -> None:
        self._client, self._lock = client, threading.RLock()
        self._step_started: float | None = None

    def send(self, message: object) -> None:
        data = ipc.encode(message)
        with self._lock:
            self._client.sendall(data)

    def forward_logs(self) -> None:
        """The client hands the engine's records to its own process's `logging`."""
        logger = logging.getLogger("longreach_engine")
        logger.setLevel(logging.INFO)
        logger.addHandler(_ForwardingHandler(self))

    def set_busy(self, busy: bool) -> None:
        """Say that a step begins now, or that the engine is idle."""
        self._step_started = time.monotonic() if busy else None

    def start_heartbeats(self, step_time: float) -> None:
        """They come from a thread, so they go on during a long step. They pause if a step hangs."""
        max_step_seconds = _MAX_STEP_SECONDS + 10 * step_time

        def beat() -> None:
            with suppress(OSError):  # the client has gone
                while True:
                    started = self._step_started
                    if started is None or time.monotonic() - started < max_step_seconds:
                        self.send(Heartbeat())
                    time.sleep(HEARTBEAT_SECONDS)

        threading.Thread(target=beat, daemon=True).start()


class _ForwardingHandler(QueueHandler):
    """The base class makes a record fit to pickle. It is sent at once, since the process may be exiting."""

    def __init__(self, connection: ClientConnection) -> None:
        super().__init__(SimpleQueue())
        self._connection = connection

    def enqueue(self, record: logging.LogRecord) -> None:
        with suppress(OSError):  # the client has gone
            self._connection.send(record)
