"""The engine's process: `python -m longreach_engine.worker FD`, started by the client."""

import gc
import os
import signal
import socket
import sys
import threading
from contextlib import ExitStack, suppress
from queue import SimpleQueue

from longreach_engine import channel
from longreach_engine.config import FLUSH_SECONDS, EngineConfig
from longreach_engine.errors import StartupError


def _listen(peer: socket.socket, inbox: "SimpleQueue[object]", last_things: ExitStack) -> None:
    """Pass messages on, and end the process when the client goes, even during a download."""
    decoder = channel.Decoder()
    try:
        while data := peer.recv(1 << 18):
            for message in decoder.feed(data):
                inbox.put(message)
    finally:
        last_things.close()
        os._exit(0)


def serve(peer: socket.socket) -> None:
    def send(message: object) -> None:
        peer.sendall(channel.encode(message))

    def report(words: str) -> None:
        if ready.is_set():
            print(f"longreach: {words}", file=sys.stderr)
        else:
            send(StartupError(words))

    inbox: SimpleQueue[object] = SimpleQueue()
    last_things, ready = ExitStack(), threading.Event()
    threading.Thread(target=_listen, args=(peer, inbox, last_things), daemon=True).start()
    config = inbox.get()
    assert isinstance(config, EngineConfig)

    # Imported late, so that the seconds it takes can be cut short like the rest.
    from longreach_engine.core import load_core
    from longreach_engine.desk import Desk
    from longreach_engine.ranks import ALONE

    try:
        with ExitStack() as stack:
            world = ALONE
            if config.ranks > 1:
                from longreach_engine.parallel.launch import joined

                world, _ = stack.enter_context(joined(config, report, last_things))
            core = load_core(config, world)
            last_things.callback(core.cache.lower.flush, FLUSH_SECONDS)
            gc.freeze()  # a collection that walked torch's modules would stall a step
            ready.set()
            send(core.info)
            with suppress(ConnectionError):
                Desk(core, inbox, send).run()
            threading.Event().wait()  # the client has gone, and `_listen` ends the process
    except StartupError as error:
        send(error)
        last_things.close()


if __name__ == "__main__":
    # A signal to the whole process group is the client's to act on: it may want to drain first.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    with suppress(ConnectionError):
        serve(socket.socket(fileno=int(sys.argv[1])))
