"""The HTTP application, and running it beside an engine."""

import asyncio
import gc
import logging
import signal
import socket
import sys
from dataclasses import replace

from fastapi import FastAPI
from fastapi.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from longreach_engine import Engine, EngineError
from longreach_engine.system.host import keep_freed_memory, return_freed_memory
from longreach_server.api import anthropic, errors, status
from longreach_server.api.middleware import RequestMiddleware
from longreach_server.api.openai import chat, completions, models, responses, tokens
from longreach_server.api.request_log import RequestLogMiddleware
from longreach_server.checkpoint import TextConfig, read_text_config
from longreach_server.logs import READY_LOGGER
from longreach_server.service import Service
from longreach_server.settings import ServerSettings
from longreach_server.transport.capacity import claim_open_files, queue_that_fits
from longreach_server.transport.server import HttpServer

_log = logging.getLogger(__name__)


def create_app(service: Service) -> ASGIApp:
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
    return RequestLogMiddleware(app)


async def run(settings: ServerSettings, engine: Engine, listener: socket.socket) -> None:
    """Serve until a signal comes or the engine stops."""
    text: asyncio.Future[TextConfig] = asyncio.Future()
    engine.on_checkpoint = lambda checkpoint: text.set_result(read_text_config(checkpoint, settings))
    max_connections = claim_open_files(settings.max_queue)
    async with engine:
        service = Service(_fit_queue(settings, max_connections), engine, text.result())
        server = HttpServer(create_app(service), service, max_connections)
        engine_stopped = asyncio.create_task(engine.stopped.wait())
        engine_stopped.add_done_callback(lambda _: setattr(server, "should_exit", True))
        # Uvicorn restores these when it ends, so a further signal cannot interrupt the engine's shutdown.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, server.handle_exit)
        _tune_interpreter()
        logging.getLogger(READY_LOGGER).info(_ready_line(service, listener))
        await server.serve([listener])
        if engine.stopped.is_set():
            raise EngineError("The engine's process died.")
    _log.info("Stopped.")


def _fit_queue(settings: ServerSettings, max_connections: int) -> ServerSettings:
    max_queue = min(settings.max_queue, queue_that_fits(max_connections, len(set(settings.api_keys))))
    if max_queue < settings.max_queue:
        _log.warning(
            "The limit on open files allows %d connections, so --max-queue is %d, not %d. Raise `ulimit -n`.",
            max_connections,
            max_queue,
            settings.max_queue,
        )
    return replace(settings, max_queue=max_queue)


def _tune_interpreter() -> None:
    # A full garbage collection stalls every stream. Requests leave no cycles, so it can be rare.
    gc.freeze()
    gc.set_threshold(700, 10, 1000)
    # The event loop waits this long for the GIL whenever a tokenizing thread holds it.
    sys.setswitchinterval(0.0005)
    # Left alone, glibc raises its bound to 32 MiB, and each text thread keeps its copies of a long body.
    keep_freed_memory(1 << 20)
    return_freed_memory()  # parsing the tokenizer took more than it keeps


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
