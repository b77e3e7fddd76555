"""One API key floods a server in several ways, while another times the first token of short requests.

    python benchmarks/floods.py [--seconds 20] [--model MODEL] [FLOOD ...]

It starts its own servers. It fails if a short request is refused or waits over a second. soak.py runs it too.
"""

import argparse
import asyncio
import json
import random
import resource
import statistics
import sys
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from urllib.parse import urlsplit

import httpx

from harness import SMALL_MODEL, Json, Server, complete, random_tokens, serving

MAX_TTFT_SECONDS = 1
FLOODING_KEY, QUIET_KEY = "flooding", "quiet"
FLAGS = "--api-key", FLOODING_KEY, "--api-key", QUIET_KEY, "--kv-memory", "512MiB", "--max-context", "8192"


def prose(size: int) -> str:
    return " ".join(random.choices(["the", "river", "stone", "under", "bright"], k=size // 6))


def csv(size: int) -> str:
    return "\n".join(f"{row},{random.random():.6f},{random.randrange(999)}" for row in range(size // 20))


def chat(text: str, **fields: object) -> tuple[str, Json]:
    return "/v1/chat/completions", {"messages": [{"role": "user", "content": text}], **fields}


def completion(tokens: int, **fields: object) -> tuple[str, Json]:
    return "/v1/completions", {"prompt": random_tokens(tokens), "ignore_eos": True, **fields}


async def post_for_ever(
    request: Callable[[], tuple[str, Json]],
    patience: float | None,
    http: httpx.AsyncClient,
    seen: Counter[str],
) -> None:
    path, body = request()
    content = json.dumps(body).encode()
    while True:
        if len(content) < 100_000:  # a new prompt misses the cache; a huge one would only slow this client
            content = json.dumps(request()[1]).encode()
        try:
            async with asyncio.timeout(patience):
                response = await http.post(path, content=content)
        except TimeoutError:
            seen["hung up"] += 1
            continue
        seen[str(response.status_code)] += 1
        await asyncio.sleep(0 if response.is_success else 1)


async def hold_connections(http: httpx.AsyncClient, seen: Counter[str]) -> None:
    """Send nothing, or half a body, and connect again when the server closes the connection."""
    address = urlsplit(str(http.base_url))
    half_a_request = (
        f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {FLOODING_KEY}\r\n"
        'Content-Type: application/json\r\nContent-Length: 99\r\n\r\n{"prompt":'
    )
    while True:
        reader, writer = await asyncio.open_connection(address.hostname, address.port)
        try:
            writer.write(random.choice([b"", half_a_request.encode()]))
            with suppress(ConnectionError):
                await reader.read()
        finally:
            writer.close()
        seen["closed"] += 1
        await asyncio.sleep(1)


@dataclass(frozen=True)
class Flood:
    clients: int
    client: Callable[[httpx.AsyncClient, Counter[str]], Awaitable[None]]
    open_files: int | None = None  # the server's limit


def posting(clients: int, request: Callable[[], tuple[str, Json]], patience: float | None = None) -> Flood:
    return Flood(clients, partial(post_for_ever, request, patience))


FLOODS = {
    "none": Flood(0, hold_connections),
    "choices": posting(10, lambda: completion(8, n=128, max_tokens=2000)),
    "pages": posting(8, lambda: completion(7000, max_tokens=1000)),
    "priority": posting(300, lambda: completion(20, max_tokens=1, priority=-100)),
    "chats": posting(32, lambda: chat(prose(500_000))),
    "hang-ups": posting(32, lambda: chat(prose(500_000)), patience=2),
    "csv": posting(4, lambda: chat(csv(5_000_000))),
    "logprobs": posting(4, lambda: chat("Hi", n=128, logprobs=True, top_logprobs=20, max_tokens=32)),
    "connections": Flood(1300, hold_connections, open_files=1024),
}


def run_flood(name: str, url: str, seconds: float) -> Counter[str]:
    async def run_clients() -> None:
        headers = {"authorization": f"Bearer {FLOODING_KEY}", "content-type": "application/json"}
        options = {"limits": httpx.Limits(max_connections=None), "timeout": None, "trust_env": False}
        async with httpx.AsyncClient(base_url=url, headers=headers, **options) as http:
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    clients = (FLOODS[name].client(http, seen) for _ in range(FLOODS[name].clients))
                    await asyncio.gather(asyncio.sleep(seconds), *clients)

    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    seen: Counter[str] = Counter()
    asyncio.run(run_clients())
    return seen


def time_short_requests(server: Server, name: str, seconds: float) -> list[float]:
    """The flood comes from another process. Each short request opens a new connection."""
    ttfts, headers = [], {"authorization": f"Bearer {QUIET_KEY}", "connection": "close"}
    with ProcessPoolExecutor(1) as pool, httpx.Client(base_url=server.url, trust_env=False) as http:
        http.headers, http.timeout = headers, 60
        flood = pool.submit(run_flood, name, server.url, seconds)
        while not flood.done():
            ttfts.append(complete(server._replace(http=http), prose(100), 2).ttft)
            time.sleep(0.2)
    print(
        f"{name:12} {len(ttfts):3} TTFTs: median {statistics.median(ttfts):.2f} s, worst {max(ttfts):.2f} s. "
        f"The flood got {dict(flood.result())}"
    )
    return ttfts


def check_floods(model: str, seconds: float, names: list[str]) -> None:
    worst = 0.0
    for name in names:
        with serving(model, *FLAGS, open_files=FLOODS[name].open_files) as server:
            worst = max(worst, *time_short_requests(server, name, seconds))
    if worst > MAX_TTFT_SECONDS:
        sys.exit(f"A short request waited {worst:.2f} s for its first token.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("floods", nargs="*", default=list(FLOODS), help=", ".join(FLOODS))
    parser.add_argument("--seconds", type=float, default=20)
    parser.add_argument("--model", default=SMALL_MODEL)
    options = parser.parse_args()
    check_floods(options.model, options.seconds, options.floods)


if __name__ == "__main__":
    main()
