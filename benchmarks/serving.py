"""Compare TTFT and throughput of OpenAI-compatible servers with the same model, in a Markdown table.

    python benchmarks/serving.py longreach=8000 vllm=8101 [--only 512,7680,load,endpoints] [--rounds 3]

The servers must be running on this machine. They take turns, so that other load on the machine affects
them alike. Prompts are random token ids, which no cache has seen. The ratio is the first server's speedup
over the best of the others, as a median over the rounds.
"""

import argparse
import asyncio
import random
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from functools import partial
from statistics import median
from typing import Any, Literal, NamedTuple

import httpx
from httpx_sse import EventSource, aconnect_sse

type Json = dict[str, Any]
type Unit = Literal["s", "tok/s"]

LOAD_PROMPT_TOKENS = 7680


class Measurement(NamedTuple):
    name: str
    unit: Unit
    value: float


class Latency(NamedTuple):
    ttft: float  # seconds
    end_to_end: float


class Client:
    def __init__(self, http: httpx.AsyncClient, seed: float) -> None:
        self._http, self._rng = http, random.Random(seed)

    def prompt(self, length: int) -> list[int]:
        return self._rng.choices(range(1000, 30000), k=length)

    async def complete(self, prompt: list[int], tokens: int) -> Latency:
        body = {"prompt": prompt, "max_tokens": tokens, "ignore_eos": True, "stream": True}
        started, chunk_times, last_chunk = time.perf_counter(), [], ""
        async with aconnect_sse(self._http, "POST", "/v1/completions", json=body) as source:
            source.response.raise_for_status()
            async for event in source.aiter_sse():
                if '"choices"' in event.data:  # parsing the JSON would take CPU time from the server
                    chunk_times.append(time.perf_counter() - started)
                    last_chunk = event.data
        if '"length"' not in last_chunk:
            raise SystemExit(f"{self._http.base_url} ended a reply early: {last_chunk}")
        return Latency(chunk_times[0], chunk_times[-1])

    async def throughput(self, prompts: list[list[int]], tokens: int) -> float:
        """Output tokens a second, with all the prompts sent at once."""
        latencies = await asyncio.gather(*(self.complete(prompt, tokens) for prompt in prompts))
        return len(prompts) * tokens / max(latency.end_to_end for latency in latencies)

    async def output_rate(self, endpoint: str, body: Json) -> float:
        """Output tokens a second, over one whole request."""
        if body["stream"] and endpoint != "responses":
            body = body | {"stream_options": {"include_usage": True}}
        response = (await self._http.post(f"/v1/{endpoint}", json=body)).raise_for_status()
        if body["stream"]:
            last = [event for event in EventSource(response).iter_sse() if event.data != "[DONE]"][-1].json()
            usage = last.get("response", last)["usage"]
        else:
            usage = response.json()["usage"]
        output_tokens = usage["output_tokens" if endpoint == "responses" else "completion_tokens"]
        return output_tokens / response.elapsed.total_seconds()


type Workload = Callable[[Client], AsyncIterator[Measurement]]


async def at_length(length: int, client: Client) -> AsyncIterator[Measurement]:
    document = client.prompt(length)
    cold = await client.complete(document, 101)
    yield Measurement(f"TTFT, cold, {length:,}", "s", cold.ttft)
    yield Measurement(f"Decode at {length:,}", "tok/s", 100 / (cold.end_to_end - cold.ttft))
    cached = await client.complete(document + client.prompt(32), 1)
    yield Measurement(f"TTFT, {length:,} cached and 32 new", "s", cached.ttft)


async def under_load(client: Client) -> AsyncIterator[Measurement]:
    document = client.prompt(LOAD_PROMPT_TOKENS)
    long_prefill = asyncio.create_task(client.complete(document, 1))
    await asyncio.sleep(1)
    short = await client.complete(client.prompt(32), 1)
    yield Measurement(f"TTFT of 32, during the prefill of {len(document):,}", "s", short.ttft)
    await long_prefill
    questions = [document + client.prompt(32) for _ in range(16)]
    rate = await client.throughput(questions, 64)
    yield Measurement(f"16 questions on a cached {len(document):,}", "tok/s", rate)
    rate = await client.throughput([client.prompt(256) for _ in range(16)], 128)
    yield Measurement("16 prompts of 256", "tok/s", rate)


async def by_endpoint(client: Client) -> AsyncIterator[Measurement]:
    for endpoint, variant, fields in endpoint_cases():
        for stream in (False, True):
            text = " ".join(map(str, client.prompt(20)))
            body = fields | prompt_fields(endpoint, text) | {"stream": stream}
            name = ", ".join(filter(None, [endpoint, variant, "streamed" if stream else ""]))
            yield Measurement(name, "tok/s", await client.output_rate(endpoint, body))


def endpoint_cases() -> list[tuple[str, str, Json]]:
    """Each case is an endpoint, a variant's name, and the request's fields."""
    numbers = {name: {"type": "integer", "minimum": 100, "maximum": 999} for name in "abcdefghijklmnop"}
    schema = {
        "type": "object",
        "properties": numbers,
        "required": list(numbers),
        "additionalProperties": False,
    }
    named_schema = {"name": "numbers", "schema": schema}
    plain = {"max_tokens": 48, "ignore_eos": True}
    structured = {"max_tokens": 48, "response_format": {"type": "json_schema", "json_schema": named_schema}}
    text_format = {"format": {"type": "json_schema", **named_schema}}
    return [
        ("completions", "", plain),
        ("completions", "logprobs", plain | {"logprobs": 5}),
        ("completions", "n = 4", plain | {"n": 4}),
        ("completions", "schema", structured),
        ("chat/completions", "", plain),
        ("chat/completions", "n = 4", plain | {"n": 4}),
        ("chat/completions", "logprobs", plain | {"logprobs": True, "top_logprobs": 5}),
        ("chat/completions", "schema", structured),
        ("responses", "", {"max_output_tokens": 48, "ignore_eos": True}),
        ("responses", "schema", {"max_output_tokens": 48, "text": text_format}),
    ]


def prompt_fields(endpoint: str, text: str) -> Json:
    if endpoint == "chat/completions":
        return {"messages": [{"role": "user", "content": text}]}
    return {"input" if endpoint == "responses" else "prompt": text}


async def run_turn(port: int, workload: Workload, seed: float) -> list[Measurement]:
    async with httpx.AsyncClient(
        base_url=f"http://127.0.0.1:{port}", timeout=1800, trust_env=False, headers={"connection": "close"}
    ) as http:
        client = Client(http, seed)
        await client.complete(client.prompt(16), 4)  # warmup
        return [measurement async for measurement in workload(client)]


def print_row(name: str, unit: Unit, values_by_server: list[list[float]]) -> None:
    cells = [f"{median(values):.3g} {unit}" for values in values_by_server]
    speeds = [[1 / value if unit == "s" else value for value in values] for values in values_by_server]
    ratios = [first / max(others) for first, *others in zip(*speeds, strict=True) if others]
    print("|", " | ".join([name, *cells, f"{median(ratios):.2f}x" if ratios else ""]), "|", flush=True)


async def compare(ports: dict[str, int], workloads: list[Workload], rounds: int, pause: float) -> None:
    print("| Work |", " | ".join(ports), "| Ratio |")
    print("|---" * (len(ports) + 2) + "|")
    for workload in workloads:
        results: dict[tuple[str, Unit], dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        for _ in range(rounds):
            seed = random.random()  # every server gets the same prompts in a round
            for server, port in ports.items():
                await asyncio.sleep(pause)
                for name, unit, value in await run_turn(port, workload, seed):
                    results[name, unit][server].append(value)
        for (name, unit), by_server in results.items():
            print_row(name, unit, list(by_server.values()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("servers", nargs="+", metavar="NAME=PORT")
    parser.add_argument(
        "--only", default="512,7680,30000,load,endpoints", help="prompt lengths, and named workloads"
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--pause", type=float, default=0, help="seconds before each turn")
    options = parser.parse_args()
    ports = {name: int(port) for name, port in (server.split("=") for server in options.servers)}
    named = {"load": under_load, "endpoints": by_endpoint}
    workloads = [named.get(name) or partial(at_length, int(name)) for name in options.only.split(",")]
    asyncio.run(compare(ports, workloads, options.rounds, options.pause))


if __name__ == "__main__":
    main()
