"""Time OpenAI-style servers that hold the same model, and print a Markdown table.

    python benchmarks/serving.py longreach=8000 vllm=8101 [--only 512,7680,load,endpoints] [--rounds 3]

The servers are on this machine and take turns, so that they meet the same load from its other
tenants. Prompts are fresh random token ids, which no cache has seen. A ratio is the median, over
the rounds, of the first server's advantage over the best of the rest.
"""

import argparse
import asyncio
import random
import re
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from functools import partial
from statistics import median

import httpx

Figure = tuple[str, str, float]  # what was measured, its unit ("s" or "tok/s"), and the value
Workload = Callable[["Contender"], AsyncIterator[Figure]]


class Contender:
    def __init__(self, http: httpx.AsyncClient, seed: float) -> None:
        self._http, self._rng = http, random.Random(seed)

    def prompt(self, length: int) -> list[int]:
        return self._rng.choices(range(1000, 30000), k=length)

    async def ask(self, prompt: list[int], tokens: int) -> tuple[float, float]:
        """Seconds until the first token and until the last."""
        body = {"prompt": prompt, "max_tokens": tokens, "ignore_eos": True, "stream": True}
        start, times = time.perf_counter(), []
        async with self._http.stream("POST", "/v1/completions", json=body) as reply:
            async for line in reply.raise_for_status().aiter_lines():
                if '"choices"' in line:
                    times.append(time.perf_counter() - start)
                    final = line
        if '"length"' not in final:
            raise SystemExit(f"{self._http.base_url} ended a reply early: {final}")
        return times[0], times[-1]

    async def rate(self, path: str, body: dict) -> float:
        """Generated tokens a second, over the whole request."""
        options = (
            {"stream_options": {"include_usage": True}} if body["stream"] and "input" not in body else {}
        )
        reply = (await self._http.post(path, json=body | options)).raise_for_status()
        return (
            int(re.findall(r'"(?:completion|output)_tokens": ?(\d+)', reply.text)[-1])
            / reply.elapsed.total_seconds()
        )

    async def crowd(self, prompts: list[list[int]], tokens: int) -> float:
        spans = await asyncio.gather(*(self.ask(prompt, tokens) for prompt in prompts))
        return len(prompts) * tokens / max(last for _, last in spans)


async def at_depth(depth: int, server: Contender) -> AsyncIterator[Figure]:
    text = server.prompt(depth)
    first, last = await server.ask(text, 101)
    yield f"First token, cold, {depth:,}", "s", first
    yield f"Decode at {depth:,}", "tok/s", 100 / (last - first)
    first, _ = await server.ask(text + server.prompt(32), 1)
    yield f"First token, {depth:,} cached and 32 new", "s", first


async def under_load(server: Contender) -> AsyncIterator[Figure]:
    text = server.prompt(7680)
    reading = asyncio.create_task(server.ask(text, 1))
    await asyncio.sleep(1)
    first, _ = await server.ask(server.prompt(32), 1)
    yield "First token of 32, during a cold 7,680", "s", first
    await reading
    questions = [text + server.prompt(32) for _ in range(16)]
    yield "16 questions on a cached 7,680", "tok/s", await server.crowd(questions, 64)
    yield "16 prompts of 256", "tok/s", await server.crowd([server.prompt(256) for _ in range(16)], 128)


async def by_endpoint(server: Contender) -> AsyncIterator[Figure]:
    fields = {name: {"type": "integer", "minimum": 100, "maximum": 999} for name in "abcdefghijklmnop"}
    schema = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    named, plain = {"name": "numbers", "schema": schema}, {"max_tokens": 48, "ignore_eos": True}
    strict = {"max_tokens": 48, "response_format": {"type": "json_schema", "json_schema": named}}
    cases = [
        *(("completions", "", plain), ("completions", ", logprobs", plain | {"logprobs": 5})),
        *(("completions", ", n = 4", plain | {"n": 4}), ("completions", ", schema", strict)),
        *(("chat/completions", "", plain), ("chat/completions", ", n = 4", plain | {"n": 4})),
        ("chat/completions", ", logprobs", plain | {"logprobs": True, "top_logprobs": 5}),
        ("chat/completions", ", schema", strict),
        ("responses", "", {"max_output_tokens": 48, "ignore_eos": True}),
        (
            "responses",
            ", schema",
            {"max_output_tokens": 48, "text": {"format": {"type": "json_schema", **named}}},
        ),
    ]
    for path, variant, body in cases:
        for stream in (False, True):
            text = " ".join(map(str, server.prompt(20)))
            given = {"completions": {"prompt": text}, "responses": {"input": text}}
            given = given.get(path, {"messages": [{"role": "user", "content": text}]})
            rate = await server.rate(f"/v1/{path}", body | given | {"stream": stream})
            yield f"{path}{variant}{', streamed' * stream}", "tok/s", rate


async def race(ports: dict[str, str], workloads: list[Workload], rounds: int, pause: float) -> None:
    print("| Work |", " | ".join(ports), "| Ratio |\n" + "|---" * (len(ports) + 2) + "|")
    for workload in workloads:
        results: dict[tuple[str, str], dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        for seed in [random.random() for _ in range(rounds)]:
            for name, port in ports.items():
                await asyncio.sleep(pause)
                settings = {"timeout": 1800, "trust_env": False, "headers": {"connection": "close"}}
                async with httpx.AsyncClient(base_url=f"http://127.0.0.1:{int(port)}", **settings) as http:
                    server = Contender(http, seed)
                    await server.ask(server.prompt(16), 4)
                    async for work, unit, value in workload(server):
                        results[work, unit][name].append(value)
        for (work, unit), series in results.items():
            cells = [f"{median(values):.3g} {unit}" for values in series.values()]
            rates = [[1 / value if unit == "s" else value for value in values] for values in series.values()]
            ratios = [ours / max(theirs) for ours, *theirs in zip(*rates, strict=True) if theirs]
            print(
                "|", " | ".join([work, *cells, f"{median(ratios):.2f}x" if ratios else ""]), "|", flush=True
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("servers", nargs="+", metavar="NAME=PORT")
    parser.add_argument("--only", default="512,7680,30000,load,endpoints", help="depths, and named workloads")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--pause", type=float, default=0, help="seconds before each turn")
    options = parser.parse_args()
    named_ports = dict(server.split("=") for server in options.servers)
    named = {"load": under_load, "endpoints": by_endpoint}
    chosen = [named.get(name) or partial(at_depth, int(name)) for name in options.only.split(",")]
    asyncio.run(race(named_ports, chosen, options.rounds, options.pause))
