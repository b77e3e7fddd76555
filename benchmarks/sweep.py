"""Everything that users call, at three sizes, each ten times the last. It starts its own server.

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

import httpx

from harness import COMMAND, SMALL, prompt_of, serving
from longreach_engine import Engine, EngineConfig, Sampling

TEXT = Path(sys.argv[1]).read_text("utf-8-sig")


def passage(tokens: int) -> str:
    """About that many, and new to every cache."""
    text = TEXT * (1 + 8 * tokens // len(TEXT))
    start = random.randrange(len(text) - 4 * tokens)
    return f"{random.random()} {text[start : start + 4 * tokens]}"


def row(work: str, least: int, prepare: Callable[[int], Callable[[], object]]) -> None:
    cells = []
    for size in (least, 10 * least, 100 * least):
        call, started = prepare(size), time.perf_counter()
        call()
        cells.append(f"{time.perf_counter() - started:.3f} s")
    print("|", " | ".join([work, f"{least:,}", *cells]), "|", flush=True)


def over_http(server: httpx.Client) -> None:
    def post(path: str, **body: object) -> Callable[[], object]:
        return lambda: server.post(path, json=body).raise_for_status()

    def again(call: Callable[[], object]) -> Callable[[], object]:
        call()
        return call

    def turns(tokens: int) -> list[dict[str, str]]:
        return [
            {"role": ("user", "assistant")[at % 2], "content": passage(25)} for at in range(tokens // 30 | 1)
        ]

    def command(*words: str, text: str = "") -> Callable[[], object]:
        line = [COMMAND, *words, "--url", str(server.base_url)]
        return partial(subprocess.run, line, input=text.encode(), capture_output=True, check=True)

    completion = partial(post, "/v1/completions", max_tokens=1)
    chat = partial(post, "/v1/chat/completions", max_tokens=1)
    row("Completions, cold", 60, lambda size: completion(prompt=passage(size)))
    row("Chat in short turns, cached", 60, lambda size: again(chat(messages=turns(size))))
    row(
        "Responses, cached",
        60,
        lambda size: again(post("/v1/responses", input=turns(size), max_output_tokens=1)),
    )
    row("Scoring a prompt", 20, lambda size: completion(prompt=passage(size), echo=True, logprobs=5))
    row(
        "A streamed reply",
        6,
        lambda size: chat(messages=turns(1), max_tokens=size, stream=True, ignore_eos=True),
    )
    row(
        "Choices of 16 tokens",
        1,
        lambda size: chat(messages=turns(1), max_tokens=16, n=size, ignore_eos=True),
    )
    row("/tokenize", 10_000, lambda size: post("/tokenize", prompt=passage(size)))
    row("/detokenize", 10_000, lambda size: post("/detokenize", tokens=prompt_of(size)))
    row("`ask`", 300, lambda size: command("ask", "Who is Jane?", text=passage(size)))
    row("`eval perplexity`", 64, lambda size: command("eval", "perplexity", "--lengths", str(size)))


def in_python() -> None:
    async def read(prompt: list[int]) -> None:
        async for _ in engine.generate(prompt, Sampling(1)):
            pass

    with asyncio.Runner() as loop:
        engine = Engine(EngineConfig(SMALL))
        loop.run(engine.__aenter__())
        row("`Engine.generate`, cold", 60, lambda size: partial(loop.run, read(prompt_of(size))))
        loop.run(engine.__aexit__())


if __name__ == "__main__":
    print("| Work | Least size | Time | At 10x | At 100x |\n|---|---|---|---|---|")
    in_python()  # this also compiles the kernels
    started = time.perf_counter()
    with serving(SMALL) as running:
        print(f"| Start-up | | {time.perf_counter() - started:.1f} s | | |")
        over_http(running)
