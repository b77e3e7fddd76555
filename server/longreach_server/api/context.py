"""The request context: what an endpoint knows of a request besides its body."""

from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Annotated

from fastapi import Depends, Request

from longreach_engine import RequestError
from longreach_server.service import Service


@dataclass
class RequestContext:
    service: Service
    tenant: str  # a digest of the API key, which keeps each key's cache apart
    arrival_time: float  # on the monotonic clock
    cleanup: ExitStack  # closed once the response has been sent
    body_size: int = 0  # bytes received so far
    _places: int = field(default=0, init=False)  # in the queue

    def admit(self, sequences: int) -> None:
        """Hold this many places in the queue until the response has been sent, or raise if there are none."""
        if sequences > (limit := self.service.settings.max_queue):
            raise RequestError(f"The prompts times n make {sequences} replies; the limit is {limit}.", "n")
        if sequences > self._places:
            self.cleanup.enter_context(self.service.admit(self.tenant, sequences - self._places))
            self._places = sequences


async def _context_of(request: Request) -> RequestContext:
    context: RequestContext = request.scope["context"]
    return context


Context = Annotated[RequestContext, Depends(_context_of)]  # an endpoint's parameter
