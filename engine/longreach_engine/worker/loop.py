"""The engine's busy loop: run a step, then handle the client's messages."""

import contextlib
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from weakref import WeakValueDictionary

from longreach_engine.core import EngineCore
from longreach_engine.messages import Abort, Request, Sampling
from longreach_engine.sampling.grammars import GrammarCompiler
from longreach_engine.sampling.processors import GrammarMatcher
from longreach_engine.scheduling.scheduler import describe_failure
from longreach_engine.worker.connection import ClientConnection

_IDLE_AFTER_SECONDS = 0.05  # another request often follows a reply at once, so idle work waits this long
_REFRESH_SECONDS = 1  # how often an idle engine looks for changes in the cache's lower levels
_GRAMMAR_THREADS = 2  # for each tenant, so that none waits for another's grammars


@dataclass(frozen=True)
class _GrammarReady:
    request: Request
    pool: ThreadPoolExecutor  # lives while a job refers to it, so a tenant never has two at once


class EngineLoop:
    """A request with a grammar reaches the scheduler only once a thread has compiled that grammar."""

    def __init__(self, core: EngineCore, inbox: "SimpleQueue[object]", client: ClientConnection) -> None:
        self._core, self._inbox, self._client = core, inbox, client
        self._grammars = GrammarCompiler(core.info)
        self._grammar_pools: WeakValueDictionary[tuple[str, ...], ThreadPoolExecutor] = WeakValueDictionary()
        self._compiling: dict[int, Future[GrammarMatcher]] = {}  # by request id

    def run(self) -> None:
        """Loop for ever. The first step is empty, and only reports what the cache starts with."""
        while True:
            self._client.set_busy(True)
            self._client.send(report := self._core.step())
            if self._core.scheduler.idle:
                self._client.set_busy(False)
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
                tenant = message.namespace[:1]
                pool = self._grammar_pools.setdefault(tenant, ThreadPoolExecutor(_GRAMMAR_THREADS))
                job: Future[GrammarMatcher] = pool.submit(self._grammars.matcher, grammar, message.namespace)
                self._compiling[message.id] = job
                job.add_done_callback(lambda _: self._inbox.put(_GrammarReady(message, pool)))
            case Request():
                scheduler.add(message)
            case _GrammarReady(request) if request.id in self._compiling:
                job = self._compiling.pop(request.id)
                if error := job.exception():
                    self._client.send(describe_failure(request.id, error))
                else:
                    scheduler.add(request, job.result())
            case Abort():
                if aborted := self._compiling.pop(message.id, None):
                    aborted.cancel()
                scheduler.remove(message.id)
