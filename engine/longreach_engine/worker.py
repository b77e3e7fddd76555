"""The engine's process: `python -m longreach_engine.worker FD`, started by the client."""

import contextlib
import gc
import os
import signal
import socket
import sys
import threading
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING

from longreach_engine import channel
from longreach_engine.config import EngineConfig
from longreach_engine.errors import StartupError
from longreach_engine.messages import Abort, Request

if TYPE_CHECKING:
    from longreach_engine.core import Core

_FOLLOW_UP_SECONDS = 0.05  # after a reply, another request often comes at once


def _listen(peer: socket.socket, inbox: "SimpleQueue[object]") -> None:
    """Pass messages on, and end the process when the client goes, even during a download."""
    decoder = channel.Decoder()
    try:
        while data := peer.recv(1 << 18):
            for message in decoder.feed(data):
                inbox.put(message)
    finally:
        os._exit(0)


def _await_message(core: "Core", inbox: "SimpleQueue[object]") -> object:
    with contextlib.suppress(Empty):
        return inbox.get(timeout=_FOLLOW_UP_SECONDS)
    while inbox.empty() and core.runner.prepare():
        pass
    return inbox.get()


def _apply(message: object, core: "Core") -> None:
    match message:
        case Request():
            core.scheduler.add(message)
        case Abort():
            core.scheduler.remove(message.id)


def serve(peer: socket.socket) -> None:
    inbox: SimpleQueue[object] = SimpleQueue()
    threading.Thread(target=_listen, args=(peer, inbox), daemon=True).start()
    config = inbox.get()
    assert isinstance(config, EngineConfig)

    # Imported late, so that the seconds it takes can be cut short like the rest.
    from longreach_engine.core import load_core

    try:
        core = load_core(config)
    except StartupError as error:
        peer.sendall(channel.encode(error))
        return
    gc.freeze()  # a collection that walked torch's modules would stall a step
    peer.sendall(channel.encode(core.info))
    while True:
        if core.scheduler.idle:
            _apply(_await_message(core, inbox), core)
        while not inbox.empty():
            _apply(inbox.get(), core)
        peer.sendall(channel.encode(core.step()))


if __name__ == "__main__":
    # A signal to the whole process group is the client's to act on: it may want to drain first.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    try:
        serve(socket.socket(fileno=int(sys.argv[1])))
    except ConnectionError:
        sys.exit(0)
