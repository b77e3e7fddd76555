"""What the endpoints share for the life of the server."""

import asyncio
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal, TypeVar

from longreach_engine import Engine, RequestError
from longreach_server.chat.template import ChatTemplate
from longreach_server.metrics import Metrics
from longreach_server.text.defaults import read_defaults
from longreach_server.text.tokenizer import Tokenizer
from longreach_server.text.truncation import Truncator

Truncation = Literal["auto", "disabled"]
Result = TypeVar("Result")

_HUGE_BODY = 1 << 20  # bytes


class BusyError(Exception):
    """The queue is full."""


@dataclass(frozen=True)
class Settings:
    model: str
    truncation: Truncation
    api_keys: tuple[str, ...] = field(repr=False)
    max_queue: int
    keep_alive: float  # seconds; 0 sends none


class Service:
    def __init__(self, settings: Settings, engine: Engine) -> None:
        self.settings, self.engine, self.model = settings, engine, settings.model
        self.started = int(time.time())
        self.tokenizer = Tokenizer(engine.info.folder)
        self.template = ChatTemplate(engine.info.folder, self.tokenizer)
        self.truncator = Truncator(self.tokenizer, self.template, engine.info.limit)
        self.defaults = read_defaults(engine.info.folder)
        self.metrics = Metrics(settings.model, engine)
        self._open = 0
        # Tokenizing takes a hundred times a text's size in memory, so huge ones go one at a time.
        self._huge_lane, self._usual_lanes = ThreadPoolExecutor(1), ThreadPoolExecutor(4)

    @contextmanager
    def admit(self, sequences: int) -> Iterator[None]:
        """Hold places in the queue."""
        most = self.settings.max_queue
        if sequences > most:
            raise RequestError(f"The prompts times n make {sequences} replies; the limit is {most}.", "n")
        if self._open + sequences > most:
            raise BusyError(f"The server's queue of {most} is full. Try again shortly.")
        self._open += sequences
        try:
            yield
        finally:
            self._open -= sequences

    async def off_loop(self, work: Callable[[], Result], size: int) -> Result:
        """Run work on `size` bytes of text in a thread."""
        lane = self._huge_lane if size > _HUGE_BODY else self._usual_lanes
        return await asyncio.get_running_loop().run_in_executor(lane, work)
