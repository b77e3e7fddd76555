"""Start a server with a small KV pool, and keep many impatient clients on it.

    python benchmarks/soak.py [--seconds 600] [--clients 200] [--model MODEL]

It fails unless every request is answered or refused with 429, and every page comes back.
"""

import argparse
import asyncio
import random
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import httpx
import psutil

PORT = 8190
URL = f"http://127.0.0.1:{PORT}"
SCHEMA = {"type": "json_schema", "json_schema": {"schema": {"enum": ["yes", "no"]}}}


def request(rng: random.Random) -> tuple[str, dict]:
    text = random.Random(rng.randrange(4)).choices(["the", "river", "stone", "under", "bright"], k=3000)
    prompt = " ".join([*text[: rng.choice([5, 20, 50, 50, 200, 700, 3000])], str(rng.random())])
    path, body = rng.choice(
        [
            (
                "completions",
                {"prompt": prompt, "n": rng.choice([1, 1, 3]), "logprobs": rng.choice([None, 2])},
            ),
            ("chat/completions", {"messages": [{"role": "user", "content": prompt}]}),
            (
                "chat/completions",
                {"messages": [{"role": "user", "content": prompt}], "response_format": SCHEMA},
            ),
            ("responses", {"input": prompt, "truncation": "auto"}),
        ]
    )
    most = rng.choice([1, 8, 30, 100])
    return f"/v1/{path}", body | {"max_tokens": most, "max_output_tokens": most, "stream": rng.random() < 0.7}


async def client(http: httpx.AsyncClient, seed: int, until: float, outcomes: Counter) -> None:
    rng = random.Random(seed)
    while time.monotonic() < until:
        path, body = request(rng)
        try:
            async with asyncio.timeout(rng.uniform(0, 10) if rng.random() < 0.25 else None):
                reply = await http.post(path, json=body)
        except TimeoutError:
            outcomes["hung up"] += 1
            continue
        ended = b"total_tokens" in reply.content or b"[DONE]" in reply.content
        fine = reply.status_code == 200 and ended and b"server_error" not in reply.content
        outcomes["answered" if fine else "refused" if reply.status_code == 429 else "FAILED"] += 1
        await asyncio.sleep(rng.uniform(1, 10) if reply.status_code == 429 else 0)


async def crowd(clients: int, seconds: float) -> Counter:
    outcomes, until = Counter(), time.monotonic() + seconds
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
    async with httpx.AsyncClient(base_url=URL, timeout=600, limits=limits, trust_env=False) as http:
        await asyncio.gather(*(client(http, seed, until, outcomes) for seed in range(clients)))
    return outcomes


def run_crowd(clients: int, seconds: float) -> Counter:
    return asyncio.run(crowd(clients, seconds))


def watch(server: psutil.Process, clients: int, seconds: float) -> None:
    """The crowd has a process of its own, so that its work does not count as the server's delay."""
    http, waits, memory = httpx.Client(base_url=URL, timeout=300, trust_env=False), [], []
    http.get("/health")
    with ProcessPoolExecutor(1) as pool:
        running = pool.submit(run_crowd, clients, seconds)
        while not running.done():
            waits += [
                http.get(path).raise_for_status().elapsed.total_seconds() for path in ("/health", "/metrics")
            ]
            memory.append(sum(each.memory_info().rss for each in (server, *server.children())) >> 20)
            time.sleep(0.1)
    time.sleep(2)
    lines = (line.split() for line in http.get("/metrics").text.splitlines() if line.startswith("vllm:"))
    metrics = {name.partition("{")[0]: float(value) for name, value in lines}
    late = [f"{1000 * wait:.0f} ms at poll {poll // 2}" for poll, wait in enumerate(waits) if wait > 0.05]
    waits.sort()
    print(dict(running.result()), f"preemptions: {metrics['vllm:num_preemptions_total']:.0f}")
    print("Resident MiB at each tenth:", [memory[len(memory) * tenth // 10 - 1] for tenth in range(1, 11)])
    for name, share in (("median", 0.5), ("99.9%", 0.999), ("worst", 1)):
        print(f"/health and /metrics, {name}: {1000 * waits[int(share * (len(waits) - 1))]:.0f} ms")
    print(f"Over 50 ms, of {len(waits)}:", late)
    if (
        running.result()["FAILED"]
        or metrics["vllm:kv_cache_usage_perc"]
        or metrics["vllm:num_requests_waiting"]
    ):
        sys.exit("A request failed, or pages were not returned.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--clients", type=int, default=200)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()
    flags = (
        f"--port {PORT} --kv-memory 64MiB --max-context 1024 --max-queue {options.clients * 3 // 4}".split()
    )
    with psutil.Popen(
        [Path(sys.executable).with_name("longreach"), "serve", options.model, *flags]
    ) as process:
        try:
            time.sleep(3)  # until it has taken the port
            watch(process, options.clients, options.seconds)
        finally:
            process.terminate()
