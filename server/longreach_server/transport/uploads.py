"""Request bodies that arrive too slowly, or that are answered before they have all arrived."""

import asyncio
import time
from contextlib import suppress

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

MAX_PAUSE = 30  # seconds
MIN_RATE = 1024  # bytes a second
_LINGER_SECONDS = 30  # for a client to finish sending a body that has been refused


class UploadMiddleware:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        if "transfer-encoding" not in headers and not int(headers.get("content-length", 0)):
            return await self._app(scope, receive, send)
        upload = _Upload(receive, send)
        await self._app(scope, upload.receive, upload.send)
        await upload.linger()


class _Upload:
    def __init__(self, receive: Receive, send: Send) -> None:
        self._receive, self._send = receive, send
        self._ended = self._response_held_open = False
        self._allowance: float = MAX_PAUSE  # seconds: waiting for the client spends it, and bytes earn it

    async def receive(self) -> Message:
        if self._ended:
            return await self._receive()
        started = time.monotonic()
        try:
            async with asyncio.timeout(self._allowance):
                message = await self._receive()
        except TimeoutError:
            self._allowance = 0
            raise HTTPException(
                408, f"The body paused for {MAX_PAUSE} seconds, or came at under {MIN_RATE} bytes a second."
            ) from None
        earned = len(message.get("body", b"")) / MIN_RATE
        self._allowance = min(MAX_PAUSE, self._allowance - (time.monotonic() - started) + earned)
        self._ended = not message.get("more_body")
        return message

    async def send(self, message: Message) -> None:
        if not self._ended:
            if message["type"] == "http.response.start":
                # A client that waits for 100 Continue sends no body now, so the connection cannot be reused.
                message["headers"] = [*message["headers"], (b"connection", b"close")]
            elif not message.get("more_body"):
                message["more_body"] = self._response_held_open = True
        await self._send(message)

    async def linger(self) -> None:
        """Discard the rest of the body. Closing on unread bytes resets TCP, which loses the response."""
        if not self._response_held_open:
            return
        with suppress(TimeoutError, HTTPException):
            async with asyncio.timeout(_LINGER_SECONDS):
                while not self._ended:
                    await self.receive()
        await self._send({"type": "http.response.body", "body": b""})
