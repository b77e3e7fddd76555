"""The cap on a request's size."""

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

MAX_BODY = 16 << 20


class BodyLimit:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        seen = 0

        async def counted() -> Message:
            nonlocal seen
            message = await receive()
            seen += len(message.get("body", b""))
            if max(seen, int(Headers(scope=scope).get("content-length", 0))) > MAX_BODY:
                raise HTTPException(413, f"The request's body is over the limit of {MAX_BODY >> 20} MiB.")
            return message

        await self._app(scope, counted if scope.get("method") == "POST" else receive, send)
