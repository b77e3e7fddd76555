"""The engine's loop: steps, and the client's messages between them."""

import contextlib
import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from queue import Empty, SimpleQueue

from longreach_engine.core import Core
from longreach_engine.grammars import Grammars
from longreach_engine.messages import Abort, Output, Request, Sampling
from longreach_engine.scheduling.steering import Matcher

_FOLLOW_UP_SECONDS = 0.05  # after a reply, another request often comes at once


@dataclass(frozen=True)
class _Compiled:
    request: Request


class Desk:
    """Hands messages to the scheduler. A request with a grammar comes back once that is compiled."""

    def __init__(self, core: Core, inbox: "SimpleQueue[object]", send: Callable[[object], None]) -> None:
        self._core, self._inbox, self._send = core, inbox, send
        self._grammars = Grammars(core.info)
        self._compiler, self._compiling = ThreadPoolExecutor(2), dict[int, Future[Matcher]]()

    def run(self) -> None:
        """For ever. The first step is empty, and reports what the cache starts with."""
        while True:
            self._send(self._core.step())
            self._take_messages()

    def _take_messages(self) -> None:
        """Take all that have come, waiting for one if there is no other work."""
        if self._core.scheduler.idle:
            self._apply(self._await_message())
        while not self._inbox.empty():
            self._apply(self._inbox.get())

    def _await_message(self) -> object:
        with contextlib.suppress(Empty):
            return self._inbox.get(timeout=_FOLLOW_UP_SECONDS)
        while self._inbox.empty() and self._core.runner.memory.prepare():
            pass
        return self._inbox.get()

    def _apply(self, message: object) -> None:
        scheduler = self._core.scheduler
        match message:
            case Request(sampling=Sampling(grammar=str(grammar))):
                job: Future[Matcher] = self._compiler.submit(
                    self._grammars.matcher, grammar, message.namespace
                )
                self._compiling[message.id] = job
                job.add_done_callback(lambda _: self._inbox.put(_Compiled(message)))
            case Request():
                scheduler.add(message)
            case _Compiled(request) if request.id in self._compiling:
                job = self._compiling.pop(request.id)
                if error := job.exception():
                    logging.getLogger(__name__).error("Grammars cannot run on this model: %s", error)
                    self._send(Output(request.id, -1, None, "error", 0, 1.0))
                else:
                    scheduler.add(request, job.result())
            case Abort():
                if unwanted := self._compiling.pop(message.id, None):
                    unwanted.cancel()
                scheduler.remove(message.id)
