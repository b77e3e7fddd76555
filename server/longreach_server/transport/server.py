"""The HTTP server: accepting connections, and draining them at shutdown."""

import asyncio
import logging
import signal
import socket
import time
from functools import partial
from types import FrameType
from typing import override

import uvicorn
from starlette.types import ASGIApp

from longreach_server.api.reply import MAX_STALL
from longreach_server.service import Service
from longreach_server.transport.capacity import ConnectionSlots
from longreach_server.transport.connection import MAX_HEAD, Connection
from longreach_server.transport.uploads import UploadMiddleware

_DRAIN_SECONDS = 30
_LAST_WRITE_SECONDS = 2  # after the drain, for clients to take their errors
_POLL_SECONDS = 0.1
_IDLE_SECONDS = 75  # longer than clients keep an idle connection, so that they close it first

_log = logging.getLogger(__name__)


class HttpServer(uvicorn.Server):
    """Uvicorn's server, with a limit on connections, and a stop that reaches requests and then the engine."""

    def __init__(self, app: ASGIApp, service: Service, max_connections: int) -> None:
        config = uvicorn.Config(
            UploadMiddleware(app),
            http="h11",
            h11_max_incomplete_event_size=MAX_HEAD,
            ws="none",
            lifespan="off",
            timeout_keep_alive=_IDLE_SECONDS,
            log_config=None,
            log_level="error",  # the request log has its warnings, with their ids
            access_log=False,
        )
        super().__init__(config)
        self._engine, self._skip_drain = service.engine, False
        self._slots = ConnectionSlots(max_connections)
        self._new_connection = partial(Connection, config, self.server_state, self._slots, service.metrics)

    @override
    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup([])
        (listener,) = sockets or []
        self._accepting = asyncio.create_task(self._accept(listener))

    async def _accept(self, listener: socket.socket) -> None:
        """Clients wait in the listen backlog for room. Out of files, uvloop's own server would drop them."""
        loop = asyncio.get_running_loop()
        listener.setblocking(False)
        while True:
            try:
                client, _ = await loop.sock_accept(listener)
                with client:  # closed here only if no transport takes it
                    client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    # The kernel ends a connection whose client takes none of its response.
                    client.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * MAX_STALL)
                    await self._slots.make_room()
                    await loop.connect_accepted_socket(
                        self._new_connection, socket.socket(fileno=client.detach())
                    )
            except OSError as error:
                _log.warning("A connection could not be accepted: %s", error)
                await asyncio.sleep(_POLL_SECONDS)

    @override
    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Uvicorn's own raises the signal again after serving, which would skip the engine's shutdown."""
        if self.should_exit and sig == signal.SIGINT:
            self._skip_drain = True
        self.should_exit = True

    @override
    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        deadline, requests = time.monotonic() + _DRAIN_SECONDS, self.server_state.tasks
        _log.info(
            "Shutting down. Open requests get %d seconds; a second Ctrl-C ends that wait.",
            _DRAIN_SECONDS,
            extra={"fields": {"open_requests": len(requests)}},
        )
        self._accepting.cancel()
        await asyncio.wait([self._accepting])
        closing = asyncio.create_task(super().shutdown(sockets))
        while not (closing.done() or self._skip_drain) and time.monotonic() < deadline:
            await asyncio.wait([closing], timeout=_POLL_SECONDS)
        if requests:
            _log.warning("Cutting replies short.", extra={"fields": {"open_requests": len(requests)}})
        self._engine.fail_requests("The server is shutting down, so the reply is cut short. Try again.")
        await asyncio.wait([closing], timeout=_LAST_WRITE_SECONDS)
        for connection in list(self.server_state.connections):  # its client is stalled
            connection.transport.abort()
        self.force_exit = True  # wait for no request that is still being tokenized
        await closing
