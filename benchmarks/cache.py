"""What the cache's disk level and 8-bit KV are worth, over HTTP. It starts its own servers.

python benchmarks/cache.py [MODEL]
"""

import os
import sys
import tempfile
import time
from array import array
from pathlib import Path
from statistics import median

from harness import SMALL, ask, prompt_of, serving
from longreach_engine.cache.levels import LowerLevels
from longreach_engine.cache.prefix import PrefixCache

MODEL = sys.argv[1] if sys.argv[1:] else SMALL
LONG = "--max-context", "32768", "--kv-memory", "2GiB", "--keep-alive", "0"


def forget_files(folder: str) -> None:
    """So that the disk is read, and not the system's copy of it."""
    os.sync()
    for path in Path(folder).glob("*/*"):
        with path.open() as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def restarts_and_int8(folder: str) -> None:
    prompts = [prompt_of(7000), prompt_of(30_000)]
    with serving(MODEL, *LONG, "--cache-dir", folder) as server:
        cold = [ask(server, prompt, 8) for prompt in prompts]
    for source in ("the system's file cache", "the disk"):
        if source == "the disk":
            forget_files(folder)
        with serving(MODEL, *LONG, "--cache-dir", folder) as server:
            for prompt, (before, _, expected, _) in zip(prompts, cold, strict=True):
                after, _, logprobs, _ = ask(server, prompt, 8)
                assert logprobs == expected
                print(
                    f"{len(prompt):,} from {source}: {after:.2f} s, cold {before:.1f}, {before / after:.0f}x"
                )
    with (
        serving(MODEL, *LONG, "--cache-dir", folder) as plain,
        serving(MODEL, *LONG, "--kv-dtype", "int8") as small,
    ):
        print(f"30,000 tokens, cold, in int8: {ask(small, prompts[1], 2)[0]:.1f} s")
        ask(plain, prompts[1], 2)
        rounds = [[ask(server, prompts[1], 48)[1] for server in (plain, small)] for _ in range(5)]
    usual, quantized = map(median, zip(*rounds, strict=True))
    print(f"Decode at 30,000: int8 {quantized:.1f} tok/s against {usual:.1f}, {quantized / usual:.2f}x")


def second_pass(folder: str) -> None:
    with serving(MODEL, "--kv-memory", "48MiB", "--cache-dir", folder) as server:
        held = server.get("/v1/models").json()["data"][0]["max_model_len"]
        documents = [prompt_of(1000) for _ in range(-(-10 * held // 1000))]
        for document in documents:
            ask(server, document + prompt_of(8), 2)
        cached = sum(ask(server, document + prompt_of(8), 2)[3] for document in documents)
    print(
        f"{len(documents)} texts, memory for {held:,} tokens: {cached / 1008 / len(documents):.1%} hit again"
    )


def index_cost() -> None:
    """A hit and a miss, each of 2,000 tokens, on a full pool."""
    for pages in (1000, 100_000):
        cache, tokens, times = PrefixCache(pages, "model", LowerLevels(None)), array("i", prompt_of(2000)), []
        for tokens[0] in range(pages // 30 + 500):
            started = time.perf_counter()
            for page_table in (cache.new_page_table(tokens, 1, ()), cache.new_page_table(tokens, 1, ())):
                cache.allocate(page_table, cache.match(page_table))
                cache.publish(page_table, len(tokens))
                cache.free(page_table, len(tokens))
            times.append(time.perf_counter() - started)
        print(f"The index with {pages:,} pages: {1e6 * median(times[-500:]):.0f} us")


if __name__ == "__main__":
    index_cost()
    for measure in (second_pass, restarts_and_int8):
        with tempfile.TemporaryDirectory() as name:
            measure(name)
