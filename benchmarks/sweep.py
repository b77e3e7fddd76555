"""Time every interface at a base size, and at 10 and 100 times that. It starts its own server.

python benchmarks/sweep.py TEXT

Set NUMBA_CPU_NAME=haswell to time the AVX2 kernels.
"""

import asyncio
import random
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from harness import COMMAND, SMALL_MODEL, Server, random_tokens, serving
from longreach_engine import Engine, EngineConfig, Sampling

SCALES = 1, 10, 100
CHARACTERS_PER_TOKEN = 4

type Call = Callable[[], object]


def print_row(name: str, base_size: int, prepare: Callable[[int], Call]) -> None:
    """`prepare` takes a size, and returns the call to time."""
    cells = []
    for scale in SCALES:
        call = prepare(scale * base_size)
        started = time.perf_counter()
        call()
        cells.append(f"{time.perf_counter() - started:.3f} s")
    print("|", " | ".join([name, f"{base_size:,}", *cells]), "|", flush=True)


def uncached_passage(text: str, tokens: int) -> str:
    """About that many tokens of the text, after a random number that makes the prefix cache miss."""
    characters = CHARACTERS_PER_TOKEN * tokens
    repeated = text * (1 + 2 * characters // len(text))
    start = random.randrange(len(repeated) - characters)
    return f"{random.random()} {repeated[start : start + characters]}"


def warmed(call: Call) -> Call:
    call()
    return call


def sweep_http(server: Server, text: str) -> None:
    passage = partial(uncached_passage, text)

    def turns(tokens: int) -> list[dict[str, str]]:
        count = tokens // 30 | 1  # odd, so that the user speaks last
        return [{"role": ("user", "assistant")[turn % 2], "content": passage(25)} for turn in range(count)]

    def post(path: str, **body: object) -> Call:
        return lambda: server.http.post(path, json=body).raise_for_status()

    def command(*arguments: str, stdin: str = "") -> Call:
        line = [COMMAND, *arguments, "--url", server.url]
        return partial(subprocess.run, line, input=stdin.encode(), capture_output=True, check=True)

    completion = partial(post, "/v1/completions", max_tokens=1)
    chat = partial(post, "/v1/chat/completions", max_tokens=1)
    long_chat = partial(chat, ignore_eos=True)
    response = partial(post, "/v1/responses", max_output_tokens=1)
    print_row("Completions, cold", 60, lambda size: completion(prompt=passage(size)))
    print_row("Chat in short turns, cached", 60, lambda size: warmed(chat(messages=turns(size))))
    print_row("Responses, cached", 60, lambda size: warmed(response(input=turns(size))))
    print_row("Prompt logprobs", 20, lambda size: completion(prompt=passage(size), echo=True, logprobs=5))
    print_row("A streamed reply", 6, lambda size: long_chat(messages=turns(1), max_tokens=size, stream=True))
    print_row("Choices of 16 tokens", 1, lambda size: long_chat(messages=turns(1), max_tokens=16, n=size))
    print_row("`/tokenize`", 10_000, lambda size: post("/tokenize", prompt=passage(size)))
    print_row("`/detokenize`", 10_000, lambda size: post("/detokenize", tokens=random_tokens(size)))
    print_row("`ask`", 300, lambda size: command("ask", "Who is Jane?", stdin=passage(size)))
    print_row("`eval perplexity`", 64, lambda size: command("eval", "perplexity", "--lengths", str(size)))


def sweep_engine() -> None:
    engine = Engine(EngineConfig(SMALL_MODEL))

    async def prefill(prompt: list[int]) -> None:
        async for _ in engine.generate(prompt, Sampling(max_tokens=1)):
            pass

    with asyncio.Runner() as loop:
        loop.run(engine.__aenter__())
        print_row("`Engine.generate`, cold", 60, lambda size: partial(loop.run, prefill(random_tokens(size))))
        loop.run(engine.__aexit__())


def main(path: str) -> None:
    text = Path(path).read_text("utf-8-sig")
    print("| Work | Base size | Time | At 10x | At 100x |\n|---|---|---|---|---|")
    sweep_engine()  # this also compiles the kernels, so that start-up is timed without that
    started = time.perf_counter()
    with serving(SMALL_MODEL) as server:
        print(f"| Start-up | | {time.perf_counter() - started:.1f} s | | |")
        sweep_http(server, text)


if __name__ == "__main__":
    main(*sys.argv[1:])
