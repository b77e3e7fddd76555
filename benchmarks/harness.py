"""Starting a server of our own, and timing a request to it."""

import json
import os
import random
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import httpx

COMMAND = str(Path(sys.executable).with_name("longreach"))
SMALL, LARGER = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M"))


@contextmanager
def serving(model: str, *flags: str) -> Iterator[httpx.Client]:
    """It ends with kill -9."""
    command = [COMMAND, "serve", model, "--port", "0", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
        try:
            url = next(found[1] for line in process.stderr if (found := re.search(r"at (http\S+)/v1", line)))
            yield httpx.Client(base_url=url, timeout=None, trust_env=False)
        finally:
            os.killpg(process.pid, 9)


def prompt_of(length: int) -> list[int]:
    return random.choices(range(100, 30_000), k=length)


def ask(server: httpx.Client, prompt: list[int], tokens: int) -> tuple[float, float, list[float], int]:
    """Seconds to the first token, tokens a second after it, the logprobs, and the cached tokens."""
    body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "logprobs": 0, "ignore_eos": True}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    started = time.perf_counter()
    with server.stream("POST", "/v1/completions", json=body) as reply:
        *chunks, (_, last) = [
            (time.perf_counter(), json.loads(line[6:]))
            for line in reply.iter_lines()
            if line.startswith("data: {")
        ]
    logprobs = [chunk["choices"][0]["logprobs"]["token_logprobs"][0] for _, chunk in chunks]
    speed = (tokens - 1) / (chunks[-1][0] - chunks[0][0])
    return chunks[0][0] - started, speed, logprobs, last["usage"]["prompt_tokens_details"]["cached_tokens"]
