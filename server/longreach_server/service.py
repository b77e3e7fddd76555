"""What the endpoints share for the life of the server."""

import asyncio
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

from longreach_engine import Engine, RequestError
from longreach_server.chat.reply_plan import ReplyPlanner
from longreach_server.chat.truncation import ChatTruncator
from longreach_server.checkpoint import TextConfig
from longreach_server.metrics import Metrics
from longreach_server.settings import ServerSettings
from longreach_server.text.truncation import Truncator

Result = TypeVar("Result")

_HUGE_BODY = 1 << 20  # bytes


class QueueFullError(Exception):
    """More sequences would be running or waiting than `--max-queue` allows."""


class Service:
    def __init__(self, settings: ServerSettings, engine: Engine, text: TextConfig) -> None:
        self.settings, self.engine = settings, engine
        self.model_names = settings.served_model_names or (settings.model,)
        self.model = self.model_names[0]
        self.started = int(time.time())
        self.tokenizer, self.template = text.tokenizer, text.template
        self.reply_planner = ReplyPlanner(self.tokenizer, engine.info.eos_tokens)
        self.truncator = Truncator(self.tokenizer, engine.info.limit)
        self.chat_truncator = ChatTruncator(self.truncator, self.template)
        self.sampling_defaults = text.sampling_defaults
        self.metrics = Metrics(self.model, engine)
        self._queued = 0  # sequences running or waiting
        # Tokenizing takes a hundred times a text's size in memory, so huge requests go one at a time.
        self._huge_text_pool, self._text_pool = ThreadPoolExecutor(1), ThreadPoolExecutor(4)

    @contextmanager
    def admit(self, sequences: int) -> Iterator[None]:
        """Count sequences against `--max-queue` for as long as the block runs."""
        limit = self.settings.max_queue
        if sequences > limit:
            raise RequestError(f"The prompts times n make {sequences} replies; the limit is {limit}.", "n")
        if self._queued + sequences > limit:
            raise QueueFullError(f"The server's queue of {limit} is full. Try again shortly.")
        self._queued += sequences
        try:
            yield
        finally:
            self._queued -= sequences

    async def run_in_thread(self, work: Callable[[], Result], body_size: int) -> Result:
        """Keep a request's templating, tokenizing and grammar checks off the event loop."""
        pool = self._huge_text_pool if body_size > _HUGE_BODY else self._text_pool
        return await asyncio.get_running_loop().run_in_executor(pool, work)
