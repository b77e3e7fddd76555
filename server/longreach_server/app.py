"""The HTTP application, and running it beside an engine."""

import asyncio
import gc
import signal
import socket
import sys
import time
from types import FrameType

import uvicorn
from fastapi import FastAPI
from fastapi.middleware.cors import CORSMiddleware

from longreach_engine import Engine, EngineError
from longreach_server.api import anthropic, errors, status
from longreach_server.api.middleware import RequestMiddleware
from longreach_server.api.openai import chat, completions, models, responses, tokens
from longreach_server.checkpoint import TextConfig, read_text_config
from longreach_server.service import Service
from longreach_server.settings import ServerSettings

_DRAIN_SECONDS = 30
_LAST_WRITE_SECONDS = 2  # after the drain, for clients to take their errors
_POLL_SECONDS = 0.1
_IDLE_SECONDS = 75  # longer than clients keep an idle connection, so that they close it first


def create_app(service: Service) -> FastAPI:
    app = FastAPI(title="Longreach", docs_url=None, redoc_url=None)
    for endpoint in (completions, chat, responses, anthropic, tokens, models, status):
        app.include_router(endpoint.router)
    for kind in errors.HANDLED:
        app.add_exception_handler(kind, errors.handle)
    app.add_middleware(RequestMiddleware, service=service)
    if origins := service.settings.allowed_origins:  # outermost, since a preflight request carries no key
        anything = ["*"]
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=anything,
            allow_headers=anything,
            expose_headers=anything,
        )
    return app


class _Server(uvicorn.Server):
    """Uvicorn's server, changed so that a stop reaches the open requests and then the engine."""

    def __init__(self, config: uvicorn.Config, engine: Engine) -> None:
        super().__init__(config)
        self._engine, self._skip_drain = engine, False

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Uvicorn's own raises the signal again after serving, which would skip the engine's shutdown."""
        if self.should_exit and sig == signal.SIGINT:
            self._skip_drain = True
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        deadline = time.monotonic() + _DRAIN_SECONDS
        closing = asyncio.create_task(super().shutdown(sockets))
        while not (closing.done() or self._skip_drain) and time.monotonic() < deadline:
            await asyncio.wait([closing], timeout=_POLL_SECONDS)
        self._engine.fail_requests("The server is shutting down, so the reply is cut short. Try again.")
        await asyncio.wait([closing], timeout=_LAST_WRITE_SECONDS)
        for connection in list(self.server_state.connections):  # its client is stalled
            connection.transport.abort()
        self.force_exit = True  # wait for no request that is still being tokenized
        await closing


def create_server(service: Service) -> uvicorn.Server:
    config = uvicorn.Config(
        create_app(service),
        log_level="warning",
        access_log=False,
        lifespan="off",
        ws="none",
        timeout_keep_alive=_IDLE_SECONDS,
    )
    return _Server(config, service.engine)


async def run(settings: ServerSettings, engine: Engine, listener: socket.socket) -> None:
    """Serve until a signal comes or the engine stops."""
    text: asyncio.Future[TextConfig] = asyncio.Future()
    engine.on_checkpoint = lambda checkpoint: text.set_result(read_text_config(checkpoint, settings))
    async with engine:
        service = Service(settings, engine, text.result())
        server = create_server(service)
        engine_stopped = asyncio.create_task(engine.stopped.wait())
        engine_stopped.add_done_callback(lambda _: setattr(server, "should_exit", True))
        # Uvicorn restores these when it ends, so a further signal cannot interrupt the engine's shutdown.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, server.handle_exit)
        _tune_interpreter()
        print(_ready_line(service, listener), file=sys.stderr)
        await server.serve([listener])
        if engine.stopped.is_set():
            raise EngineError("The engine's process died.")


def _tune_interpreter() -> None:
    # A full garbage collection stalls every stream. Requests leave no cycles, so it can be rare.
    gc.freeze()
    gc.set_threshold(700, 10, 1000)
    # The event loop waits this long for the GIL whenever a tokenizing thread holds it.
    sys.setswitchinterval(0.0005)


def _ready_line(service: Service, listener: socket.socket) -> str:
    info, (host, port) = service.engine.info, listener.getsockname()[:2]
    address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    factor = "" if info.tiers.rule in ("grouped", "none") else f" with factor {info.tiers.factor:g}"
    ranks = f", {info.ranks} ranks" if info.ranks > 1 else ""
    return (
        f"Serving {service.model} at http://{address}/v1 "
        f"(window {info.window}, limit {info.limit}, rule {info.tiers.rule}{factor}, "
        f"KV for {info.kv_tokens} tokens; "
        f"{info.dtype} on {info.device}, {info.kernels} kernels{ranks}). "
        f"Chat template: {service.template.description}."
    )
