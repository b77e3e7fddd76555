"""Measure the prefix cache's index, its disk level and 8-bit KV. It starts its own servers.

python benchmarks/cache.py [MODEL]
"""

import math
import os
import sys
import tempfile
import time
from array import array
from pathlib import Path
from statistics import median

from harness import SMALL_MODEL, complete_greedily, random_tokens, serving
from longreach_engine.cache.levels import LowerLevels
from longreach_engine.cache.prefix import PrefixCache

PROMPT_LENGTHS = 7000, 30_000
LONG_CONTEXT_FLAGS = "--max-context", "32768", "--kv-memory", "2GiB", "--keep-alive", "0"
DOCUMENT_TOKENS, QUESTION_TOKENS = 1000, 8
OVERSUBSCRIPTION = 10  # the documents' tokens over what the KV cache holds


def index_overhead() -> None:
    """Time one miss and one hit, each of 2,000 tokens, when every page is in use."""
    timed_rounds = 500
    for pages in (1000, 100_000):
        cache = PrefixCache(pages, "model", LowerLevels(None))
        tokens, seconds = array("i", random_tokens(2000)), []
        rounds_to_fill = pages // 30
        for round_index in range(rounds_to_fill + timed_rounds):
            tokens[0] = round_index  # makes every page's hash new
            started = time.perf_counter()
            for page_table in (cache.new_page_table(tokens, 1, ()), cache.new_page_table(tokens, 1, ())):
                cache.allocate(page_table, cache.match(page_table))
                cache.publish(page_table, len(tokens))
                cache.free(page_table, len(tokens))
            seconds.append(time.perf_counter() - started)
        print(f"The index with {pages:,} pages: {1e6 * median(seconds[-timed_rounds:]):.0f} us")


def hit_rate_beyond_memory(model: str, cache_dir: str) -> None:
    """Ask about far more documents than memory holds, and then ask about each again."""
    with serving(model, "--kv-memory", "48MiB", "--cache-dir", cache_dir) as server:
        capacity = server.http.get("/v1/models").json()["data"][0]["max_model_len"]
        count = math.ceil(OVERSUBSCRIPTION * capacity / DOCUMENT_TOKENS)
        documents = [random_tokens(DOCUMENT_TOKENS) for _ in range(count)]

        def ask_about_each() -> int:
            prompts = (document + random_tokens(QUESTION_TOKENS) for document in documents)
            return sum(complete_greedily(server, prompt, 2).cached_tokens for prompt in prompts)

        ask_about_each()
        hit_rate = ask_about_each() / (count * (DOCUMENT_TOKENS + QUESTION_TOKENS))
    print(f"{count} documents, KV cache of {capacity:,} tokens: second-pass hit rate {hit_rate:.1%}")


def ttft_after_restart(model: str, cache_dir: str, prompts: list[list[int]]) -> None:
    flags = *LONG_CONTEXT_FLAGS, "--cache-dir", cache_dir
    with serving(model, *flags) as server:
        cold_runs = [complete_greedily(server, prompt, 8) for prompt in prompts]
    for source in ("the OS page cache", "the disk"):
        if source == "the disk":
            drop_from_os_page_cache(cache_dir)
        with serving(model, *flags) as server:
            for prompt, cold in zip(prompts, cold_runs, strict=True):
                warm = complete_greedily(server, prompt, 8)
                assert warm.logprobs == cold.logprobs
                print(
                    f"TTFT of {len(prompt):,} from {source}: {warm.ttft:.2f} s, "
                    f"cold {cold.ttft:.1f}, {cold.ttft / warm.ttft:.0f}x"
                )


def drop_from_os_page_cache(cache_dir: str) -> None:
    os.sync()
    for path in Path(cache_dir).glob("*/*"):
        with path.open() as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def decode_with_int8_kv(model: str, cache_dir: str, prompt: list[int]) -> None:
    """`cache_dir` already holds the prompt, which saves the baseline its prefill."""
    with (
        serving(model, *LONG_CONTEXT_FLAGS, "--cache-dir", cache_dir) as baseline,
        serving(model, *LONG_CONTEXT_FLAGS, "--kv-dtype", "int8") as quantized,
    ):
        print(f"TTFT of {len(prompt):,}, cold, in int8: {complete_greedily(quantized, prompt, 2).ttft:.1f} s")
        complete_greedily(baseline, prompt, 2)
        rounds = [
            [complete_greedily(server, prompt, 48).decode_rate for server in (baseline, quantized)]
            for _ in range(5)
        ]
    baseline_rate, int8_rate = map(median, zip(*rounds, strict=True))
    print(
        f"Decode at {len(prompt):,}: int8 {int8_rate:.1f} tok/s against {baseline_rate:.1f}, "
        f"{int8_rate / baseline_rate:.2f}x"
    )


def main(model: str = SMALL_MODEL) -> None:
    index_overhead()
    with tempfile.TemporaryDirectory() as cache_dir:
        hit_rate_beyond_memory(model, cache_dir)
    with tempfile.TemporaryDirectory() as cache_dir:
        prompts = [random_tokens(length) for length in PROMPT_LENGTHS]
        ttft_after_restart(model, cache_dir, prompts)
        decode_with_int8_kv(model, cache_dir, prompts[-1])


if __name__ == "__main__":
    main(*sys.argv[1:])
