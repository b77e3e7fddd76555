"""What the benchmarks share: starting a server, and timing a streamed completion."""

import os
import random
import re
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import httpx
from httpx_sse import connect_sse

COMMAND = str(Path(sys.executable).with_name("longreach"))
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGER_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"

type Json = dict[str, Any]


class Server(NamedTuple):
    url: str
    http: httpx.Client
    pid: int


@dataclass(frozen=True)
class Completion:
    ttft: float  # seconds
    decode_rate: float  # tokens a second, after the first
    choices: list[Json]  # one from each streamed chunk
    cached_tokens: int

    @property
    def text(self) -> str:
        return "".join(choice["text"] for choice in self.choices)

    @property
    def logprobs(self) -> list[float]:
        return [choice["logprobs"]["token_logprobs"][0] for choice in self.choices]


@contextmanager
def serving(model: str, *flags: str, open_files: int | None = None) -> Iterator[Server]:
    """Run `longreach serve` on a free port, and end it and its engine with SIGKILL."""
    command = [COMMAND, "serve", model, "--port", "0", *flags]
    if open_files:
        command = ["prlimit", f"--nofile={open_files}", *command]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
        # Once the server is ready, its log is passed on, but for the lines about single requests.
        notable = (line for line in process.stderr if " id=" not in line or " ERROR " in line)
        forward_log = threading.Thread(target=sys.stderr.writelines, args=(notable,))
        try:
            url = _wait_until_ready(process.stderr)
            forward_log.start()
            with httpx.Client(base_url=url, timeout=None, trust_env=False) as http:
                yield Server(url, http, process.pid)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            if forward_log.is_alive():
                forward_log.join()


def _wait_until_ready(log: Iterable[str]) -> str:
    """Read a server's log up to the line that gives its URL."""
    lines = []
    for line in log:
        if ready := re.search(r"at (http\S+)/v1", line):
            return ready[1]
        lines.append(line)
    raise SystemExit(f"The server did not start:\n{''.join(lines)}")


def random_tokens(length: int) -> list[int]:
    return random.choices(range(100, 30_000), k=length)


def complete_greedily(server: Server, prompt: list[int], tokens: int) -> Completion:
    return complete(server, prompt, tokens, temperature=0, logprobs=0)


def complete(server: Server, prompt: str | list[int], tokens: int, **sampling: float) -> Completion:
    """Stream a reply of exactly `tokens` tokens, which must be at least two."""
    body = {"prompt": prompt, "max_tokens": tokens, "ignore_eos": True, **sampling}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    started = time.perf_counter()
    with connect_sse(server.http, "POST", "/v1/completions", json=body) as source:
        source.response.raise_for_status()
        events = [
            (time.perf_counter(), event.json()) for event in source.iter_sse() if event.data != "[DONE]"
        ]
    *chunks, (_, usage_chunk) = events
    first_time, last_time = chunks[0][0], chunks[-1][0]
    return Completion(
        ttft=first_time - started,
        decode_rate=(tokens - 1) / (last_time - first_time),
        choices=[chunk["choices"][0] for _, chunk in chunks],
        cached_tokens=usage_chunk["usage"]["prompt_tokens_details"]["cached_tokens"],
    )
