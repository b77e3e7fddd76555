"""The async client of an engine that runs in its own process."""

import asyncio
import contextlib
import logging
import signal
import socket
import subprocess
from array import array
from collections.abc import AsyncGenerator, Callable, Collection, Sequence
from itertools import count
from typing import Any, Self

from longreach_engine.config import FLUSH_SECONDS, CheckpointInfo, EngineConfig
from longreach_engine.errors import (
    ContextOverflowError,
    EngineUnavailableError,
    RequestError,
    StartupError,
)
from longreach_engine.messages import (
    HEARTBEAT_SECONDS,
    Abort,
    Admission,
    EngineInfo,
    Failure,
    Heartbeat,
    Output,
    Progress,
    Request,
    Sampling,
    SchedulerStats,
    StepReport,
)
from longreach_engine.system import ipc, processes

_RANK_SHUTDOWN_SECONDS = 2  # for a stopping engine to tell its other ranks
_EXIT_SECONDS = 10  # for a process that has closed its socket to give its exit status
_MAX_SILENCE_SECONDS = 25  # without a heartbeat, after which the engine counts as hung

_Update = Output | Failure | Progress | Admission

_log = logging.getLogger(__name__)


class Engine:
    """Use as `async with Engine(config) as engine`, from one event loop.

    The process starts at once, so the model loads while the caller does other work. It ends with
    the `async with` block, or when the caller's process does.
    """

    info: EngineInfo

    def __init__(self, config: EngineConfig) -> None:
        self.stats = SchedulerStats()  # as of the last step
        self.observers: list[Callable[[StepReport], None]] = []  # each is called after every step
        # Called while the engine loads, before it fetches the weights. An exception ends the start-up.
        self.on_checkpoint: Callable[[CheckpointInfo], None] = lambda _: None
        self.stopped = asyncio.Event()
        self._ids = count()
        self._shutdown_seconds = FLUSH_SECONDS if config.cache_dir else 0
        if config.ranks > 1:
            self._shutdown_seconds += _RANK_SHUTDOWN_SECONDS
        self._queues: dict[int, asyncio.Queue[_Update | None]] = {}  # by request id; None fails a stream
        self._failure: str | None = None  # once set, why every request fails
        self._silent_seconds = 0.0
        self._socket, worker_socket = socket.socketpair()
        with worker_socket:
            self._process = self._start_worker(worker_socket)
        self._socket.sendall(ipc.encode(config))

    def _start_worker(self, connection: socket.socket) -> "subprocess.Popen[bytes]":
        command = processes.leader_command(connection.fileno())
        return subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[connection.fileno()])

    async def __aenter__(self) -> Self:
        reader, self._writer = await asyncio.open_connection(sock=self._socket)
        ready: asyncio.Future[EngineInfo] = asyncio.get_running_loop().create_future()
        self._listener = asyncio.create_task(self._listen(reader, ready))
        try:
            self.info = await ready
        except BaseException:
            await self.__aexit__()
            raise
        self._watchdog = asyncio.create_task(self._count_silence())
        self._listener.add_done_callback(lambda _: self._watchdog.cancel())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._writer.close()
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):  # it flushes the disk cache first
                await asyncio.to_thread(self._process.wait, self._shutdown_seconds)
        finally:
            self._process.kill()
        await self._listener
        await asyncio.to_thread(self._process.wait)

    @property
    def problem(self) -> str | None:
        """Why the engine cannot take a request now, or None if it is healthy. A hung one may recover."""
        if self._failure is None and self._silent_seconds >= _MAX_SILENCE_SECONDS:
            return f"The engine has not responded for {self._silent_seconds:.0f} seconds."
        return self._failure

    def generate(
        self,
        prompt: Sequence[int],
        sampling: Sampling | None = None,
        namespace: Sequence[str] = (),
        on_progress: Callable[[Progress], None] | None = None,
        on_admission: Callable[[Admission], None] | None = None,
    ) -> AsyncGenerator[Output, None]:
        """Stream a reply. Closing the generator, or cancelling its task, aborts the request.

        An invalid request raises `RequestError` here, before anything is sent.
        """
        sampling = sampling or Sampling()
        if not len(prompt):
            raise RequestError("The prompt is empty; it needs at least one token.", "prompt")
        if len(prompt) >= self.info.limit:
            raise ContextOverflowError(len(prompt), self.info.limit)
        token_fields = {
            "prompt": prompt,
            "stop_token_ids": sampling.stop_token_ids,
            "logit_bias": sampling.logit_bias,
        }
        for field, tokens in token_fields.items():
            self.check_tokens(tokens, field)
        if (
            sampling.min_tokens
            and len(self.info.eos_tokens.union(sampling.stop_token_ids)) >= self.info.vocabulary
        ):
            raise RequestError("min_tokens cannot be used when every token stops the reply.", "min_tokens")
        if not all(isinstance(part, str) for part in namespace):
            raise RequestError("A namespace must consist of strings.", "namespace")
        request = Request(next(self._ids), array("i", list(prompt)), sampling, tuple(namespace))
        return self._stream(request, {Progress: on_progress, Admission: on_admission})

    def fail_requests(self, message: str) -> None:
        """Make every open request, and every later one, raise `EngineError`. The first message stands."""
        self._failure = self._failure or message
        for queue in self._queues.values():
            queue.put_nowait(None)

    def check_tokens(self, tokens: Collection[int], field: str) -> None:
        for token in (min(tokens, default=0), max(tokens, default=0)):
            if not 0 <= token < self.info.vocabulary:
                known = f"the model's ids run from 0 to {self.info.vocabulary - 1}"
                raise RequestError(f"{field} has the token id {token}, but {known}.", field)

    async def _stream(
        self, request: Request, callbacks: dict[type, Callable[[Any], None] | None]
    ) -> AsyncGenerator[Output, None]:
        if problem := self.problem:
            raise EngineUnavailableError(problem)
        queue = self._queues[request.id] = asyncio.Queue()
        try:
            self._writer.write(ipc.encode(request))
            while True:
                output = await queue.get()
                if output is None:
                    raise EngineUnavailableError(self._failure)
                if isinstance(output, Failure):
                    raise output.error
                if not isinstance(output, Output):
                    if callback := callbacks[type(output)]:
                        callback(output)
                    continue
                yield output
                if output.finish_reason:
                    return
        finally:
            if self._queues.pop(request.id, None) and not self._writer.is_closing():
                self._writer.write(ipc.encode(Abort(request.id)))

    async def _listen(self, reader: asyncio.StreamReader, ready: "asyncio.Future[EngineInfo]") -> None:
        decoder = ipc.MessageDecoder()
        try:
            with contextlib.suppress(ConnectionError):
                while data := await reader.read(ipc.READ_BYTES):
                    for message in decoder.feed(data):
                        self._handle(message, ready)
        finally:
            self.stopped.set()
            self._writer.close()
            self.fail_requests("The engine stopped before the reply ended.")
            if not ready.done():
                message = await self._describe_death()
                if not ready.done():  # the caller may have been cancelled meanwhile
                    ready.set_exception(StartupError(message))

    def _handle(self, message: object, ready: "asyncio.Future[EngineInfo]") -> None:
        match message:
            case StepReport():
                self._handle_report(message)
            case Heartbeat():
                if self._silent_seconds >= _MAX_SILENCE_SECONDS:
                    _log.warning("The engine responds again.")
                self._silent_seconds = 0
            case Failure():
                self._dispatch(message)
            case logging.LogRecord():
                if (logger := logging.getLogger(message.name)).isEnabledFor(message.levelno):
                    logger.handle(message)
            case CheckpointInfo() if not ready.done():
                try:
                    self.on_checkpoint(message)
                except Exception as error:
                    ready.set_exception(error)
            case EngineInfo() if not ready.done():
                ready.set_result(message)
            case StartupError() if not ready.done():
                ready.set_exception(message)

    async def _count_silence(self) -> None:
        """This counts ticks, not the clock's time, so a pause of this process is not taken for a hang."""
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            was_healthy = self.problem is None
            self._silent_seconds += HEARTBEAT_SECONDS
            if was_healthy and self.problem:
                _log.error("%s", self.problem)

    async def _describe_death(self) -> str:
        try:
            status = await asyncio.to_thread(self._process.wait, _EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            return "The engine's process closed its connection while loading. See its output above."
        if status >= 0:
            return f"The engine's process exited with status {status} while loading. See its output above."
        advice = "See its output above."
        if -status == signal.SIGKILL:
            advice = "See whether the system's log shows that it ran out of memory."
        return f"The engine's process was killed by signal {-status} while loading. {advice}"

    def _handle_report(self, report: StepReport) -> None:
        self.stats = report.stats
        for observer in self.observers:
            observer(report)
        for updates in (report.admissions, report.progress, report.outputs, report.failures):
            for update in updates:
                self._dispatch(update)

    def _dispatch(self, update: _Update) -> None:
        if queue := self._queues.get(update.request_id):
            queue.put_nowait(update)
            if isinstance(update, Failure) or (isinstance(update, Output) and update.finish_reason):
                del self._queues[update.request_id]
