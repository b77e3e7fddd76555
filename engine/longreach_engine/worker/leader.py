"""The engine's process, and rank 0. `Engine` starts it as `python -m longreach_engine.worker.leader FD`."""

import gc
import logging
import os
import socket
import sys
import threading
from contextlib import ExitStack, suppress
from queue import SimpleQueue

from longreach_engine.config import FLUSH_SECONDS, EngineConfig
from longreach_engine.errors import StartupError
from longreach_engine.system import host, ipc
from longreach_engine.system.processes import ignore_stop_signals, use_unnamed_semaphores
from longreach_engine.worker.connection import ClientConnection

_log = logging.getLogger("longreach_engine.worker.leader")  # `__name__` is "__main__"


def _receive_messages(client: socket.socket, inbox: "SimpleQueue[object]", cleanup: ExitStack) -> None:
    """Queue the client's messages, and exit the process when it disconnects, even during a download."""
    decoder = ipc.MessageDecoder()
    try:
        while data := client.recv(ipc.READ_BYTES):
            for message in decoder.feed(data):
                inbox.put(message)
    finally:
        try:
            cleanup.close()
        except Exception:
            _log.exception("The engine failed to shut down cleanly.")
        finally:
            os._exit(0)


def serve(client: socket.socket) -> None:
    inbox: SimpleQueue[object] = SimpleQueue()
    cleanup, ready = ExitStack(), threading.Event()

    connection = ClientConnection(client)
    connection.forward_logs()
    send = connection.send

    def report_error(message: str) -> None:
        if ready.is_set():
            _log.error("%s", message)
        else:
            send(StartupError(message))

    threading.Thread(target=_receive_messages, args=(client, inbox, cleanup), daemon=True).start()
    config = inbox.get()
    assert isinstance(config, EngineConfig)

    # These take seconds to import. By now the thread above can exit the process if the client leaves.
    from longreach_engine.startup.core import load_core
    from longreach_engine.system.process_groups import SINGLE_RANK
    from longreach_engine.worker.loop import EngineLoop

    try:
        with ExitStack() as stack:
            parallel = SINGLE_RANK
            if config.ranks > 1:
                from longreach_engine.parallel.launch import init_distributed

                parallel, _ = stack.enter_context(init_distributed(config, report_error, cleanup))
            core = load_core(config, parallel, on_checkpoint=send)
            cleanup.callback(core.cache.lower.flush, FLUSH_SECONDS)
            gc.freeze()  # a collection that walked torch's modules would stall a step
            ready.set()
            send(core.info)
            connection.start_heartbeats(config.step_time)
            with suppress(ConnectionError):
                EngineLoop(core, inbox, connection).run()
            threading.Event().wait()  # the client has gone, and `_receive_messages` exits the process
    except StartupError as error:
        send(error)
        cleanup.close()
    except Exception:
        _log.exception("The engine failed.")
        sys.exit(1)


if __name__ == "__main__":
    ignore_stop_signals()
    use_unnamed_semaphores()
    host.keep_freed_memory(host.STEP_BLOCK_BYTES)
    host.shorten_openmp_spinning()
    with suppress(ConnectionError):
        serve(socket.socket(fileno=int(sys.argv[1])))
