"""What the endpoints share for the life of the server."""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from longreach_engine import Engine
from longreach_server.chat.reply_plan import ReplyPlanner
from longreach_server.chat.truncation import ChatTruncator
from longreach_server.checkpoint import TextConfig
from longreach_server.fair_shares import Quota
from longreach_server.metrics import Metrics
from longreach_server.settings import ServerSettings
from longreach_server.text.truncation import Truncator
from longreach_server.text_threads import TextThreads

MAX_HELD_BODIES = 256 << 20  # bytes of long bodies that are arriving, or that wait for or have a text thread


class QueueFullError(Exception):
    """The server has no room for the request now, and its key has used its share."""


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
        self.text_threads = TextThreads()
        keys = len(set(settings.api_keys))
        self._queue, self._bodies = Quota(settings.max_queue, keys), Quota(MAX_HELD_BODIES, keys)

    def admit(self, tenant: str, sequences: int) -> AbstractContextManager[None]:
        """Count sequences against `--max-queue` for as long as the block runs."""
        return _holding(self._queue, tenant, sequences, f"queue of {self._queue.capacity}")

    def hold_body(self, tenant: str, size: int) -> AbstractContextManager[None]:
        return _holding(self._bodies, tenant, size, f"{self._bodies.capacity >> 20} MiB for waiting bodies")


@contextmanager
def _holding(quota: Quota, tenant: str, amount: int, name: str) -> Iterator[None]:
    if not quota.take(tenant, amount):
        raise QueueFullError(f"The server's {name} is full. Try again shortly.")
    try:
        yield
    finally:
        quota.give_back(tenant, amount)
