"""`longreach serve`. Its flags are the fields of `ServerSettings` and `EngineConfig`."""

import errno
import logging
import os
import socket

import typer
import uvloop

from longreach_engine import Engine, EngineConfig, EngineError, StartupError
from longreach_engine.system.processes import exec_follower_unless_leader
from longreach_server.logs import logging_to_stderr
from longreach_server.settings import ServerSettings

_log = logging.getLogger(__name__)


def serve(settings: ServerSettings, config: EngineConfig) -> None:
    """Serve a model over an OpenAI-style API."""
    with logging_to_stderr(settings.log_level, settings.log_format):
        try:
            _serve(settings, config)
        except (StartupError, EngineError, OSError) as error:
            _log.error("%s", error)
            raise typer.Exit(1) from None


def _serve(settings: ServerSettings, config: EngineConfig) -> None:
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # leave the cores to the engine
    exec_follower_unless_leader(config)
    with _listen(settings.host, settings.port) as listener:
        engine = Engine(config)
        # The server is slow to import, so it is imported while the engine's process loads the model.
        from longreach_server.app import run

        uvloop.run(run(settings, engine, listener))


def _listen(host: str, port: int) -> socket.socket:
    """Bind before the model loads, so that a taken port fails at once. Early connections wait."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            message = f"Port {port} is taken. Stop what holds it, or choose another with --port."
        else:
            message = f"Cannot listen on {host}:{port}: {error.strerror}. Check --host and --port."
        raise StartupError(message) from None
