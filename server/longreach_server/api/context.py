"""The request context: what an endpoint knows of a request besides its body."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Request

from longreach_server.service import Result, Service


@dataclass
class RequestContext:
    service: Service
    tenant: str  # a digest of the API key, which keeps each key's cache apart
    arrival_time: float  # on the monotonic clock
    cleanup: ExitStack  # closed once the response has been sent
    body_size: int = 0  # bytes received so far

    def admit(self, sequences: int) -> None:
        """Take places in the queue until the response has been sent, or raise if there are none."""
        self.cleanup.enter_context(self.service.admit(sequences))

    async def run_in_thread(self, work: Callable[[], Result]) -> Result:
        return await self.service.run_in_thread(work, self.body_size)


async def _context_of(request: Request) -> RequestContext:
    context: RequestContext = request.scope["context"]
    return context


Context = Annotated[RequestContext, Depends(_context_of)]  # an endpoint's parameter
