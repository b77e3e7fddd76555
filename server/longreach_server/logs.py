"""The server's log: text or JSON lines on stderr.

A record's named values travel as `extra={"fields": {...}}`. Text from a client belongs there, where it is
quoted, and never in the message.
"""

import json
import logging
import os
import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from queue import SimpleQueue
from typing import Any, override

from longreach_server.settings import LogFormat, LogLevel

READY_LOGGER = "longreach_server.ready"  # scripts wait for its one line, so --log-level does not hide it

_MAX_BACKLOG = 10_000  # lines that wait for stderr; later ones are dropped
_BATCH_SECONDS = 0.05  # between writes, so that the writer seldom takes the GIL from the event loop
_LAST_WRITE_SECONDS = 2
_STDERR = 2
_NEEDS_NO_QUOTES = re.compile(r"[\w./:@+\[\]-]+", re.ASCII)

_log = logging.getLogger(__name__)


@contextmanager
def logging_to_stderr(level: LogLevel, log_format: LogFormat) -> Iterator[None]:
    """Take over this process's logging. Other libraries, such as uvicorn, give only warnings and errors."""
    threshold, root = logging.getLevelNamesMapping()[level.upper()], logging.getLogger()
    handler = _BackgroundHandler()
    handler.setFormatter(JsonFormatter() if log_format == "json" else TextFormatter())
    root.addHandler(handler)
    root.setLevel(max(threshold, logging.WARNING))
    for name in ("longreach_cli", "longreach_server", "longreach_engine"):
        logging.getLogger(name).setLevel(threshold)
    logging.getLogger(READY_LOGGER).setLevel(logging.INFO)
    logging.captureWarnings(True)
    try:
        yield
    finally:
        root.removeHandler(handler)
        handler.finish()


def _timestamp(record: logging.LogRecord) -> str:
    return datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")[:-6] + "Z"


def _fields(record: logging.LogRecord) -> dict[str, Any]:
    return {name: value for name, value in getattr(record, "fields", {}).items() if value is not None}


class JsonFormatter(logging.Formatter):
    @override
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": _timestamp(record),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": super().format(record),
        }
        return json.dumps(line | _fields(record), default=str)


class TextFormatter(logging.Formatter):
    """Only a record starts at the margin: a traceback is indented, and control characters are escaped."""

    @override
    def format(self, record: logging.LogRecord) -> str:
        first, *rest = (
            line if line.isprintable() else repr(line)[1:-1] for line in super().format(record).split("\n")
        )
        fields = "".join(f" {name}={self._quote(str(value))}" for name, value in _fields(record).items())
        return "\n    ".join([f"{_timestamp(record)} {record.levelname} {first}{fields}", *rest])

    @staticmethod
    def _quote(text: str) -> str:
        return text if _NEEDS_NO_QUOTES.fullmatch(text) else json.dumps(text)


class _BackgroundHandler(logging.Handler):
    """Writes from a thread and drops what does not fit, so a full pipe stalls neither requests nor exit.

    The standard `QueueListener` does not serve: it cannot be stopped while its write is blocked.
    """

    def __init__(self) -> None:
        super().__init__()
        self._lines: SimpleQueue[str] = SimpleQueue()  # an empty one ends the writer
        self._dropped = 0
        self._writer = threading.Thread(target=self._write_batches, name="log", daemon=True)
        self._writer.start()

    @override
    def emit(self, record: logging.LogRecord) -> None:
        if self._lines.qsize() >= _MAX_BACKLOG:
            self._dropped += 1
            return
        self._report_dropped()
        try:
            self._lines.put(self.format(record) + "\n")
        except Exception:
            self.handleError(record)

    def finish(self) -> None:
        self._report_dropped()
        self._lines.put("")
        self._writer.join(_LAST_WRITE_SECONDS)

    def _report_dropped(self) -> None:
        if dropped := self._dropped:
            self._dropped = 0
            message = f"{dropped} log lines were dropped, because stderr was not read in time."
            notice = _log.makeRecord(_log.name, logging.WARNING, __file__, 0, message, (), None)
            self._lines.put(self.format(notice) + "\n")

    def _write_batches(self) -> None:
        while True:
            batch = [self._lines.get()]
            batch += [self._lines.get() for _ in range(self._lines.qsize())]
            _write("".join(batch).encode())
            if "" in batch:
                return
            time.sleep(_BATCH_SECONDS)


def _write(data: bytes) -> None:
    """Not through `sys.stderr`, whose lock a blocked write would hold while the interpreter exits."""
    while data:
        try:
            data = data[os.write(_STDERR, data) :]
        except BlockingIOError:
            time.sleep(_BATCH_SECONDS)
        except OSError:  # the reader has gone, or the disk is full
            return
