"""One HTTP/1.x connection.

The parser is h11. Uvicorn's quicker one, httptools, drops the body of a request with an Upgrade header, and
sends chunked coding to HTTP/1.0 clients.
"""

import asyncio
import re
from contextlib import suppress
from http import HTTPStatus
from typing import Any, override
from urllib.parse import unquote

import h11
import uvicorn
from starlette.exceptions import HTTPException
from starlette.responses import Response
from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.server import ServerState

from longreach_server.api.errors import TooManyConnectionsError, error_response, refuse
from longreach_server.api.request_log import ID_HEADER, RequestRecord
from longreach_server.metrics import Metrics
from longreach_server.transport.capacity import ConnectionSlots
from longreach_server.transport.uploads import MIN_RATE

HEAD_SECONDS = 30  # for a request's line and headers to arrive
MAX_HEAD = 64 << 10  # bytes
_LINGER_SECONDS = 5  # for a client to read what is left before its connection is reset
_ORIGIN = re.compile(rb"https?://[^/]*", re.IGNORECASE)


class Connection(H11Protocol):
    def __init__(
        self, config: uvicorn.Config, state: ServerState, slots: ConnectionSlots, metrics: Metrics
    ) -> None:
        super().__init__(config, state, app_state={})
        self._slots, self._metrics = slots, metrics
        self._timer: asyncio.TimerHandle | None = None  # runs while a head is awaited, or the end
        self._refused = False
        self.app = self._serve

    @override
    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._slots.opened(self)
        self._timer = self.loop.call_later(HEAD_SECONDS, self._time_out)

    @override
    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._slots.closed(self)
        self._cancel_timer()
        self._unset_keepalive_if_required()
        self.app = None  # it refers back to this connection, and full garbage collections are rare

    @override
    def data_received(self, data: bytes) -> None:
        if self._refused:
            return
        starts_request = self.conn.their_state is h11.IDLE and not self._timer
        if starts_request or len(data) >= MIN_RATE:  # a trickle does not count as activity
            self._slots.mark_active(self)
        super().data_received(data)
        if self.conn.their_state is h11.IDLE and not self._timer:
            self._timer = self.loop.call_later(HEAD_SECONDS, self._time_out)

    @override
    def handle_events(self) -> None:
        """Uvicorn calls this after each read, and after each response that leaves the connection open."""
        super().handle_events()
        if self._refused:
            return
        if self.conn.their_state is not h11.IDLE:
            self._cancel_timer()
        self._update_idleness()

    @override
    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._update_idleness()

    @override
    def pause_writing(self) -> None:
        super().pause_writing()
        self._update_idleness()

    @override
    def resume_writing(self) -> None:
        super().resume_writing()
        self._update_idleness()

    def evict(self) -> None:
        error = TooManyConnectionsError(self._slots.limit)
        if self.timeout_keep_alive_task and not self.transport.is_closing():
            # It is between requests, so nothing is refused. But one may be on its way, and needs an answer.
            self._write(error_response(error, ""), RequestRecord.of(self._unparsed_scope()))
        else:
            self._refuse(error)
        self.transport.close()  # once its buffer has been written
        self._abort_later()

    @override
    def send_400_response(self, msg: str) -> None:
        problem = f"The request is not valid HTTP/1.x, or its headers are over {MAX_HEAD >> 10} KiB."
        self._refuse(HTTPException(400, problem))

    @override
    def _should_upgrade(self) -> bool:
        """A server may ignore Upgrade, and answer in HTTP/1.1."""
        return False

    async def _serve(self, scope: Any, receive: Any, send: Any) -> None:
        cycle = self.cycle
        if origin := _ORIGIN.match(scope["raw_path"]):  # the absolute form, as sent to a proxy
            scope["raw_path"] = scope["raw_path"][origin.end() :] or b"/"
            scope["path"] = unquote(scope["raw_path"])
        if cycle.disconnected and self._refused:
            return
        with suppress(asyncio.CancelledError):  # the process is exiting
            await self.config.loaded_app(scope, receive, send)
        if not (cycle.response_complete or cycle.disconnected):  # the application gave up on this client
            cycle.disconnected = True
            self.transport.abort()

    def _time_out(self) -> None:
        self._refuse(HTTPException(408, f"The request's headers did not arrive in {HEAD_SECONDS} seconds."))

    def _refuse(self, error: Exception) -> None:
        """Answer in the application's place. What the client sends from now on is discarded."""
        if self._refused or self.transport.is_closing():
            return
        self._refused = True
        under_way = self.cycle is not None and not self.cycle.response_complete
        if not (under_way and self.cycle.response_started):
            self._answer(dict(self.scope) if under_way else self._unparsed_scope(), error)
        if under_way:
            self.cycle.disconnected = True
            self.cycle.message_event.set()
        self.transport.write_eof()
        self.flow.resume_reading()
        self._update_idleness()
        self._abort_later()

    def _abort_later(self) -> None:
        self._cancel_timer()
        self._timer = self.loop.call_later(_LINGER_SECONDS, self.transport.abort)

    def _update_idleness(self) -> None:
        awaits_request = self.conn.their_state in (h11.IDLE, h11.SEND_BODY)
        if awaits_request or self.flow.write_paused or self._refused or self.transport.is_closing():
            self._slots.mark_idle(self)
        else:
            self._slots.mark_active(self)

    def _answer(self, scope: dict[str, Any], error: Exception) -> None:
        logged_by_application = "record" in scope
        record = scope.setdefault("record", RequestRecord.of(scope))
        response = refuse(self._metrics, error, scope)
        record.status = response.status_code
        self._write(response, record)
        if not logged_by_application:
            record.log()

    def _write(self, response: Response, record: RequestRecord) -> None:
        """This goes around h11, whose state may allow no response."""
        response.headers.update({ID_HEADER: record.id, "connection": "close"})
        status = HTTPStatus(response.status_code)
        lines = [f"HTTP/1.1 {status.value} {status.phrase}".encode(), *map(b": ".join, response.raw_headers)]
        self.transport.write(b"\r\n".join([*lines, b"", response.body]))

    def _unparsed_scope(self) -> dict[str, Any]:
        return {"method": "", "path": "", "headers": [], "client": self.client}

    def _cancel_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
