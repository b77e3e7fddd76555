"""The whole server in the test's own process, on a loopback port. Its engine runs on a thread.

The scheduler, the cache, grammars and the sampler are the real ones. The model is either real too, on the
reference kernels, or a script.
"""

import asyncio
import socket
import threading
import time
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import fields, replace
from queue import SimpleQueue

import torch
import uvloop

from longreach_engine import Engine, EngineConfig
from longreach_engine.plan import StepResult
from longreach_engine.sampling.logits import process_logits
from longreach_engine.sampling.sampler import sample
from longreach_engine.startup.core import load_core
from longreach_engine.system import ipc
from longreach_engine.worker.connection import ClientConnection
from longreach_engine.worker.loop import EngineLoop
from longreach_server.app import create_app
from longreach_server.checkpoint import read_text_config
from longreach_server.service import Service
from longreach_server.settings import ServerSettings
from longreach_server.transport.server import HttpServer
from support.driving import TEST_DEFAULTS
from support.serving import Client


class ScriptedRunner:
    """Runs the model until it is given a script: the tokens that every reply then prefers, in order."""

    def __init__(self, core, inbox):
        self.script, self.hold_from = None, None
        self.kv_cache = core.runner.kv_cache
        self._model, self._info, self._inbox = core.runner, core.info, inbox

    def run(self, plan):
        while self._is_held(plan):
            time.sleep(0.001)
        if self.script is None:
            return self._model.run(plan)
        sampled = {chunk.key: self._sample(chunk.sampling) for chunk in plan if chunk.sampling}
        return StepResult(sampled, seconds=0.001)

    def _is_held(self, plan):
        alone = len(plan) == 1 and self._inbox.empty()
        return alone and self.hold_from is not None and plan[0].start >= self.hold_from

    def _sample(self, metadata):
        position = metadata.seed % 2**32  # in the reply
        logits = torch.zeros(1, self._info.vocabulary)
        logits[0, self.script[position] if position < len(self.script) else min(self._info.eos_tokens)] = 100
        return sample(process_logits(logits, [metadata])[0].numpy(), logits[0].numpy(), metadata)


class _WorkerThread(threading.Thread):
    """Stands where `Engine` has its process."""

    wait = threading.Thread.join

    def kill(self):
        """The thread ends by itself once the client disconnects."""


class ThreadEngine(Engine):
    def __init__(self, config):
        self._inbox, core = SimpleQueue(), load_core(config)
        self.runner = ScriptedRunner(core, self._inbox)
        self._core = replace(core, runner=self.runner)
        super().__init__(config)

    def generate(self, prompt, *arguments):
        self.last_prompt = prompt
        return super().generate(prompt, *arguments)

    def _start_worker(self, connection):
        connection = connection.dup()

        client = ClientConnection(connection)

        def receive():
            decoder = ipc.MessageDecoder()
            with suppress(ConnectionError):
                while data := connection.recv(ipc.READ_BYTES):
                    for message in decoder.feed(data):
                        self._inbox.put(message)
            self._inbox.put(None)  # wakes the loop, whose next send fails

        def work():
            with connection, suppress(ConnectionError):
                client.send(self._core.info)
                client.start_heartbeats(step_time=0)
                EngineLoop(self._core, self._inbox, client).run()

        threading.Thread(target=receive, daemon=True).start()
        worker = _WorkerThread(target=work, daemon=True)
        worker.start()
        return worker


class InProcessServer(Client):
    def __init__(self, service, url):
        super().__init__(service.model, url)
        self.service, self._runner = service, service.engine.runner

    @property
    def last_prompt(self):
        """The text of the last prompt that reached the engine."""
        return b"".join(map(self.service.tokenizer.token_bytes, self.service.engine.last_prompt)).decode()

    def script(self, text):
        """From now on the model writes this text, control tokens included, and then ends its turn."""
        self._runner.script = self.service.tokenizer.encode(text)

    @contextmanager
    def holding_sequences(self, position):
        """A sequence stops at this position, except in steps that another request or an abort needs."""
        self._runner.hold_from = position
        try:
            yield
        finally:
            self._runner.hold_from = None


@contextmanager
def serving_in_process(model, max_connections=1024, **options):
    """`options` are fields of `ServerSettings` or of `EngineConfig`."""
    own = {field.name: options.pop(field.name) for field in fields(ServerSettings) if field.name in options}
    settings = ServerSettings(str(model), **own)
    config = EngineConfig(str(model), **TEST_DEFAULTS | {"threads": 1} | options)
    started = Future()

    async def serve(listener):
        async with ThreadEngine(config) as engine:
            service = Service(settings, engine, read_text_config(engine.info.checkpoint, settings))
            server = HttpServer(create_app(service), service, max_connections)
            started.set_result((service, server))
            await server.serve([listener])

    def run(listener):
        try:
            uvloop.run(serve(listener))
        except (Exception, asyncio.CancelledError) as error:
            started.set_exception(error)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=run, args=(listener,), daemon=True)
        thread.start()
        service, server = started.result()
        try:
            yield InProcessServer(service, url)
        finally:
            server.should_exit = True
            thread.join()
