"""What HTTP and the request log cost: throughput, and the API process's CPU time, at two log levels.

    python benchmarks/overhead.py [MODEL] [--rounds 5]

Two servers take turns, so that drift in the machine's speed falls on both. A tiny model shows the most.
"""

import argparse
import os
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psutil

from harness import SMALL_MODEL, Server, serving

CLIENTS = 8
LEVELS = "info", "error"  # a line for each request, and none
STREAM_TOKENS = 128


def list_models(server: Server) -> None:
    server.http.get("/v1/models").raise_for_status()


def complete(server: Server, tokens: int = 1, stream: bool = False) -> None:
    body = {"prompt": "the", "max_tokens": tokens, "ignore_eos": True, "stream": stream, "seed": 0}
    server.http.post("/v1/completions", json=body).raise_for_status()


# For each: the request, how many a round sends, and the units in one.
WORKLOADS: dict[str, tuple[Callable[[Server], None], int, int]] = {
    "GET /v1/models": (list_models, 2000, 1),
    "one-token completion": (complete, 400, 1),
    "streamed token": (lambda server: complete(server, STREAM_TOKENS, stream=True), 32, STREAM_TOKENS),
}


def measure(server: Server, request: Callable[[Server], None], count: int, units: int) -> tuple[float, float]:
    """Units a second, and microseconds of the API process's CPU time for each."""
    process = psutil.Process(server.pid)
    started, cpu_before = time.perf_counter(), sum(process.cpu_times()[:2])
    with ThreadPoolExecutor(CLIENTS) as pool:
        list(pool.map(request, [server] * count))
    seconds, cpu = time.perf_counter() - started, sum(process.cpu_times()[:2]) - cpu_before
    return count * units / seconds, 1e6 * cpu / (count * units)


def summary(values: tuple[float, ...]) -> str:
    return f"{statistics.median(values):.0f} ({min(values):.0f} to {max(values):.0f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=SMALL_MODEL)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    results = defaultdict(list)
    with ExitStack() as stack:
        servers = {}
        for level in LEVELS:
            os.environ["LONGREACH_LOG_LEVEL"] = level
            servers[level] = stack.enter_context(serving(arguments.model))
            complete(servers[level], STREAM_TOKENS, stream=True)  # warms it up
        for turn in range(arguments.rounds):
            for name, workload in WORKLOADS.items():
                for level in reversed(LEVELS) if turn % 2 else LEVELS:
                    results[name, level].append(measure(servers[level], *workload))
    print("| Unit | --log-level | Units a second | CPU µs for each |\n|---|---|---|---|")
    for (name, level), rounds in results.items():
        rates, cpu = zip(*rounds, strict=True)
        print(f"| {name} | {level} | {summary(rates)} | {summary(cpu)} |")


if __name__ == "__main__":
    main()
