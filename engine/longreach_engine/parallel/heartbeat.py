"""A heartbeat between the ranks, so that all of them exit when one fails, stops or is lost."""

import os
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import NoReturn

import torch
from torch import distributed

from longreach_engine.errors import StartupError

_INTERVAL_SECONDS = 0.25
_TIMEOUT = timedelta(seconds=20)  # for a lost machine; a killed process is noticed at once
_MESSAGE_BYTES = 2048
_CLEAN_EXIT = "\n"  # the message of a rank that stops without an error


class Heartbeat:
    """A thread that all-gathers each rank's exit message, which is empty while the rank is healthy.

    On the first message it exits the process, even if the main thread is blocked in a collective.
    That skips all other clean-up, so it calls `before_exit`.
    """

    def __init__(self, report_error: Callable[[str], None], before_exit: Callable[[], None]) -> None:
        self._before_exit = before_exit
        self._report_error, self._message, self._send_now = report_error, "", threading.Event()
        threading.Thread(target=self._run, daemon=True).start()

    def exit_all(self, message: str = _CLEAN_EXIT) -> NoReturn:
        self._message = self._message or message
        self._send_now.set()
        while True:  # until the heartbeat thread exits the process
            time.sleep(60)

    @contextmanager
    def exit_all_on_error(self) -> Iterator[None]:
        """If a lost rank caused the error, the heartbeat fails too, and reports that instead."""
        rank = distributed.get_rank()
        try:
            yield
        except StartupError as error:
            self.exit_all(f"Rank {rank}: {error}" if rank else str(error))
        except Exception:
            self.exit_all(f"Rank {rank} failed: {traceback.format_exc()[-_MESSAGE_BYTES // 2 :]}")

    def _run(self) -> None:
        message = ""
        try:
            while not message:
                self._send_now.wait(_INTERVAL_SECONDS)
                message = self._exchange_messages()
        except RuntimeError:
            message = "A rank has died or cannot be reached, so all of them stop."
        try:
            self._before_exit()
            if message != _CLEAN_EXIT:
                self._report_error(message)
        finally:
            os._exit(0 if message == _CLEAN_EXIT else 1)

    def _exchange_messages(self) -> str:
        """The message of the lowest rank that has one."""
        own = bytearray(self._message.encode(errors="replace")[:_MESSAGE_BYTES].ljust(_MESSAGE_BYTES, b"\0"))
        gathered = torch.empty(distributed.get_world_size(), _MESSAGE_BYTES, dtype=torch.uint8)
        work = distributed.all_gather(list(gathered), torch.frombuffer(own, dtype=torch.uint8), async_op=True)
        work.wait(_TIMEOUT)
        messages = (row.tobytes().rstrip(b"\0") for row in gathered.numpy())
        return next(filter(None, messages), b"").decode(errors="replace")
