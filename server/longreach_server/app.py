"""The HTTP application, and running it beside an engine."""

import asyncio
import gc
import socket
import sys

import uvicorn
from fastapi import FastAPI

from longreach_engine import Engine, EngineError
from longreach_server.api import errors, status
from longreach_server.api.guard import Guard
from longreach_server.api.openai import chat, completions, models, responses, tokens
from longreach_server.service import Service, Settings

_DRAIN_SECONDS = 30
_IDLE_SECONDS = 75  # longer than clients keep an idle connection, so that they close it first


def create_app(service: Service) -> FastAPI:
    app = FastAPI(title="Longreach", docs_url=None, redoc_url=None)
    for endpoint in (completions, chat, responses, tokens, models, status):
        app.include_router(endpoint.router)
    for kind in errors.HANDLED:
        app.add_exception_handler(kind, errors.handle)
    app.add_middleware(Guard, service=service)
    return app


async def run(settings: Settings, engine: Engine, listener: socket.socket) -> None:
    """Serve until a signal comes or the engine stops."""
    async with engine:
        config = uvicorn.Config(
            create_app(Service(settings, engine)),
            log_level="warning",
            access_log=False,
            lifespan="off",
            ws="none",
            timeout_keep_alive=_IDLE_SECONDS,
            timeout_graceful_shutdown=_DRAIN_SECONDS,
        )
        server = uvicorn.Server(config)
        watch = asyncio.create_task(engine.stopped.wait())
        watch.add_done_callback(lambda _: setattr(server, "should_exit", True))
        gc.freeze()
        gc.set_threshold(700, 10, 1000)  # a full collection stalls every stream, and requests leave no cycles
        sys.setswitchinterval(0.0005)  # the loop waits this long for the GIL each time a text thread has it
        print(_ready_line(settings.model, engine, listener), file=sys.stderr)
        await server.serve([listener])
        if engine.stopped.is_set():
            raise EngineError("The engine's process died.")


def _ready_line(model: str, engine: Engine, listener: socket.socket) -> str:
    info, (host, port) = engine.info, listener.getsockname()[:2]
    factor = f" with factor {info.tiers.factor:g}" * (info.tiers.rule not in ("grouped", "none"))
    return (
        f"Serving {model} at http://{f'[{host}]' if ':' in host else host}:{port}/v1 "
        f"(window {info.window}, limit {info.limit}, rule {info.tiers.rule}{factor}, "
        f"KV for {info.kv_tokens} tokens; "
        f"{info.dtype} on {info.device}, {info.kernels} kernels{f', {info.ranks} ranks' * (info.ranks > 1)})"
    )
