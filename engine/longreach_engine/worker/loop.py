"""The engine's busy loop: run a step, then handle the client's messages."""

import contextlib
import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from queue import Empty, SimpleQueue

from longreach_engine.core import EngineCore
from longreach_engine.messages import Abort, Output, Request, Sampling
from longreach_engine.sampling.grammars import GrammarCompiler
from longreach_engine.sampling.processors import GrammarMatcher

_IDLE_AFTER_SECONDS = 0.05  # another request often follows a reply at once, so idle work waits this long
_REFRESH_SECONDS = 1  # how often an idle engine looks for changes in the cache's lower levels

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _GrammarReady:
    request: Request


class EngineLoop:
    """A request with a grammar reaches the scheduler only once a thread has compiled that grammar."""

    def __init__(
        self, core: EngineCore, inbox: "SimpleQueue[object]", send: Callable[[object], None]
    ) -> None:
        self._core, self._inbox, self._send = core, inbox, send
        self._grammars, self._grammar_threads = GrammarCompiler(core.info), ThreadPoolExecutor(2)
        self._compiling: dict[int, Future[GrammarMatcher]] = {}  # by request id

    def run(self) -> None:
        """Loop for ever. The first step is empty, and only reports what the cache starts with."""
        while True:
            self._send(report := self._core.step())
            if self._core.scheduler.idle:
                self._handle(self._wait_for_message(report.stats.level_bytes))
            while not self._inbox.empty():
                self._handle(self._inbox.get())

    def _wait_for_message(self, reported_sizes: dict[str, int]) -> object:
        """The next message, or None once a lower level's size has changed and a step should report it."""
        with contextlib.suppress(Empty):
            return self._inbox.get(timeout=_IDLE_AFTER_SECONDS)
        while self._inbox.empty() and self._core.runner.kv_cache.prefault():
            pass
        lower = self._core.cache.lower
        while lower.sizes == reported_sizes:
            with contextlib.suppress(Empty):
                return self._inbox.get(timeout=_REFRESH_SECONDS if lower.levels else None)
            lower.refresh()
        return None

    def _handle(self, message: object) -> None:
        scheduler = self._core.scheduler
        match message:
            case Request(sampling=Sampling(grammar=str(grammar))):
                job: Future[GrammarMatcher] = self._grammar_threads.submit(
                    self._grammars.matcher, grammar, message.namespace
                )
                self._compiling[message.id] = job
                job.add_done_callback(lambda _: self._inbox.put(_GrammarReady(message)))
            case Request():
                scheduler.add(message)
            case _GrammarReady(request) if request.id in self._compiling:
                job = self._compiling.pop(request.id)
                if error := job.exception():
                    _log.error("Grammars cannot run on this model: %s", error)
                    self._send(Output(request.id, -1, None, "error", cached_tokens=0, rope_scale=1.0))
                else:
                    scheduler.add(request, job.result())
            case Abort():
                if aborted := self._compiling.pop(message.id, None):
                    aborted.cancel()
                scheduler.remove(message.id)
