"""All ranks end together: when one is lost, or has something to say as it goes."""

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

_INTERVAL = 0.25  # seconds
_SILENCE = timedelta(seconds=20)  # a killed rank is missed at once, and a lost machine after this long
_WORDS = 2048  # bytes
_FAREWELL = "\n"


class Pulse:
    """A thread that trades beats on the default group. It ends the process, whatever that is waiting for."""

    def __init__(self, report: Callable[[str], None]) -> None:
        self._report, self._words, self._urgent = report, "", threading.Event()
        threading.Thread(target=self._beat, daemon=True).start()

    def end(self, words: str = _FAREWELL) -> NoReturn:
        self._words = self._words or words
        self._urgent.set()
        while True:
            time.sleep(60)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """A failure inside ends every rank. If a lost rank caused it, that is what gets reported."""
        rank = distributed.get_rank()
        try:
            yield
        except StartupError as error:
            self.end(f"Rank {rank}: " * bool(rank) + str(error))
        except Exception:
            self.end(f"Rank {rank} failed: {traceback.format_exc()[-_WORDS // 2 :]}")

    def _beat(self) -> None:
        said = ""
        try:
            while not said:
                self._urgent.wait(_INTERVAL)
                said = self._trade()
        except RuntimeError:
            said = "A rank has died or cannot be reached, so all of them stop."
        try:
            if said != _FAREWELL:
                self._report(said)
        finally:
            os._exit(said != _FAREWELL)

    def _trade(self) -> str:
        own = bytearray(self._words.encode(errors="replace")[:_WORDS].ljust(_WORDS, b"\0"))
        beats = torch.empty(distributed.get_world_size(), _WORDS, dtype=torch.uint8)
        work = distributed.all_gather(list(beats), torch.frombuffer(own, dtype=torch.uint8), async_op=True)
        work.wait(_SILENCE)
        said = (beat.tobytes().rstrip(b"\0") for beat in beats.numpy())
        return next(filter(None, said), b"").decode(errors="replace")
