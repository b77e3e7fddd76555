"""A soak test: many clients, some of which disconnect early, on a server with a small KV cache.

    python benchmarks/soak.py [--seconds 600] [--clients 200] [--model MODEL]

It starts its own server. It fails unless every request is answered or gets 429, and every page is freed.
Then it runs each flood of floods.py.
"""

import argparse
import asyncio
import random
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from floods import FLOODS, check_floods
from harness import SMALL_MODEL, Json, Server, serving

YES_OR_NO = {"type": "json_schema", "json_schema": {"schema": {"enum": ["yes", "no"]}}}
DISCONNECT_PROBABILITY = 0.25
PROBES = "/health", "/metrics"
SLOW_PROBE_SECONDS = 0.05


def random_request(rng: random.Random) -> tuple[str, Json]:
    """A path and a body. A prompt begins with one of four documents, so that prefixes are shared."""
    document = random.Random(rng.randrange(4)).choices(["the", "river", "stone", "under", "bright"], k=3000)
    prompt = " ".join([*document[: rng.choice([5, 20, 50, 50, 200, 700, 3000])], str(rng.random())])
    messages = [{"role": "user", "content": prompt}]
    completion = {"prompt": prompt, "n": rng.choice([1, 1, 3]), "logprobs": rng.choice([None, 2])}
    path, body = rng.choice(
        [
            ("/v1/completions", completion),
            ("/v1/chat/completions", {"messages": messages}),
            ("/v1/chat/completions", {"messages": messages, "response_format": YES_OR_NO}),
            ("/v1/responses", {"input": prompt, "truncation": "auto"}),
        ]
    )
    max_tokens = rng.choice([1, 8, 30, 100])
    return path, body | {
        "max_tokens": max_tokens,
        "max_output_tokens": max_tokens,
        "stream": rng.random() < 0.7,
    }


def classify(response: httpx.Response) -> str:
    if response.status_code == 429:
        return "refused"
    complete = b"total_tokens" in response.content or b"[DONE]" in response.content
    if response.status_code == 200 and complete and b"server_error" not in response.content:
        return "answered"
    return "FAILED"


async def run_client(http: httpx.AsyncClient, seed: int, deadline: float) -> Counter[str]:
    rng, outcomes = random.Random(seed), Counter()
    while time.monotonic() < deadline:
        path, body = random_request(rng)
        timeout = rng.uniform(0, 10) if rng.random() < DISCONNECT_PROBABILITY else None
        try:
            async with asyncio.timeout(timeout):
                response = await http.post(path, json=body)
        except TimeoutError:
            outcomes["disconnected"] += 1
            continue
        outcomes[classify(response)] += 1
        await asyncio.sleep(rng.uniform(1, 10) if response.status_code == 429 else 0)
    return outcomes


def generate_load(url: str, clients: int, seconds: float) -> Counter[str]:
    async def run_clients() -> list[Counter[str]]:
        deadline = time.monotonic() + seconds
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        async with httpx.AsyncClient(base_url=url, timeout=600, limits=limits, trust_env=False) as http:
            return await asyncio.gather(*(run_client(http, seed, deadline) for seed in range(clients)))

    return sum(asyncio.run(run_clients()), Counter())


def resident_mib(server: Server) -> int:
    process = psutil.Process(server.pid)
    return sum(member.memory_info().rss for member in (process, *process.children())) >> 20


def read_metrics(server: Server) -> dict[str, float]:
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    return {sample.name: sample.value for family in families for sample in family.samples}


def print_probe_latencies(latencies: list[float]) -> None:
    ordered = sorted(latencies)
    for name, quantile in (("median", 0.5), ("99.9%", 0.999), ("worst", 1)):
        print(f"{' and '.join(PROBES)}, {name}: {1000 * ordered[int(quantile * (len(ordered) - 1))]:.0f} ms")
    slow = [
        f"{1000 * latency:.0f} ms at poll {index // len(PROBES)}"
        for index, latency in enumerate(latencies)
        if latency > SLOW_PROBE_SECONDS
    ]
    print(f"Over {1000 * SLOW_PROBE_SECONDS:.0f} ms, of {len(latencies)}:", slow)


def soak(server: Server, clients: int, seconds: float) -> None:
    """The load comes from another process, so that generating it does not delay the probes."""
    latencies, memory = [], []
    server.http.timeout = httpx.Timeout(300)
    server.http.get("/health")
    with ProcessPoolExecutor(1) as pool:
        load = pool.submit(generate_load, server.url, clients, seconds)
        while not load.done():
            latencies += [server.http.get(path).raise_for_status().elapsed.total_seconds() for path in PROBES]
            memory.append(resident_mib(server))
            time.sleep(0.1)
    time.sleep(2)  # for the last aborts to reach the engine
    outcomes, metrics = load.result(), read_metrics(server)
    print(dict(outcomes), f"preemptions: {metrics['vllm:num_preemptions_total']:.0f}")
    print("Resident MiB at each tenth:", [memory[len(memory) * tenth // 10 - 1] for tenth in range(1, 11)])
    print_probe_latencies(latencies)
    if outcomes["FAILED"] or metrics["vllm:kv_cache_usage_perc"] or metrics["vllm:num_requests_waiting"]:
        sys.exit("A request failed, or pages were not freed.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--clients", type=int, default=200)
    parser.add_argument("--model", default=SMALL_MODEL)
    options = parser.parse_args()
    max_queue = options.clients * 3 // 4  # so that some requests get 429
    flags = "--kv-memory", "64MiB", "--max-context", "1024", "--max-queue", str(max_queue)
    with serving(options.model, *flags) as server:
        soak(server, options.clients, options.seconds)
    check_floods(options.model, options.seconds / 30, list(FLOODS))


if __name__ == "__main__":
    main()
