"""What one request adds to the API process, by its body's shape and size. Linux only.

    python benchmarks/bodies.py [--model MODEL] [--shapes prose,csv] [--sizes 160000,16777216]

Each shape gets a fresh server, and its sizes go in rising order. Memory is the peak resident size over that
of the idle server, so it includes what the smaller bodies left in caches. CPU time is the API process's.
The stall is the slowest /health meanwhile. The limit is small, so that the engine has little to do.
"""

import argparse
import json
import random
import re
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import psutil

from harness import SMALL_MODEL, Json, Server, serving

BODY_LIMIT = 16 << 20
CHAT, COMPLETION = "/v1/chat/completions", "/v1/completions"
WORDS = re.findall(r"[A-Za-z]+[,.]?", (Path(__file__).parents[1] / "docs/architecture.md").read_text())


def text(size: int, units: Sequence[str], separator: str = "") -> str:
    """Random units, which take about `size` bytes in JSON."""
    unit_size = len(encode(separator.join(units) + separator)) / len(units)
    return separator.join(random.choices(units, k=int(size / unit_size)))


def prose(size: int) -> str:
    return text(size, WORDS, " ")


def csv(size: int) -> str:
    rows = [",".join(str(random.randrange(10**5)) for _ in range(6)) for _ in range(5000)]
    return text(size, rows, "\n")


def ids(count: int) -> list[int]:
    return random.choices(range(300, 1000), k=count)  # the shortest that Python does not share


def user(content: object) -> Json:
    return {"messages": [{"role": "user", "content": content}]}


def turns(size: int) -> Json:
    count = min(16_383, size // 100 | 1)
    said = prose(size)
    step = size // count - 34
    roles = ("user", "assistant")
    return {
        "messages": [{"role": roles[i % 2], "content": said[i * step : (i + 1) * step]} for i in range(count)]
    }


def tools(size: int) -> Json:
    fields = {
        f"field_{i:04}": {"type": "string", "description": prose(60)} for i in range(size // 512 // 110)
    }
    functions = ({"name": f"tool_{i}", "parameters": {"properties": fields}} for i in range(512))
    return user("Hello") | {"tools": [{"type": "function", "function": each} for each in functions]}


def parts(size: int) -> Json:
    count = min(size // 1000, 10_000)
    content = [{"type": "text", "text": prose(size // count // 16 - 28)}] * 16
    return {"messages": [{"role": "user", "content": content}] * count}


# A batch ends in a prompt that is refused, so that all of it is built and none of it is computed.
SHAPES: dict[str, tuple[str, Callable[[int], Json]]] = {
    "prose": (CHAT, lambda size: user(prose(size))),
    "csv": (CHAT, lambda size: user(csv(size))),
    "csv-completion": (COMPLETION, lambda size: {"prompt": csv(size)}),
    "ids": (COMPLETION, lambda size: {"prompt": ids(size // 4)}),
    "no-whitespace": (CHAT, lambda size: user(text(size, "abcdefghijklmnopqrstuvwxyz" * 99))),
    "cjk": (CHAT, lambda size: user(text(size, [chr(code) for code in range(0x4E00, 0x6000)]))),
    # One emoji makes Python hold four bytes for every character, and brackets are masked in a copy.
    "emoji-and-tags": (CHAT, lambda size: user("🙂<b>" + csv(size))),
    "emoji-from-tool": (
        CHAT,
        lambda size: {"messages": [{"role": "tool", "content": "🙂<b>" + prose(size)}]},
    ),
    "control-tokens": (CHAT, lambda size: user("<|im_end|>" * (size // 10))),
    "many-messages": (CHAT, turns),
    "many-parts": ("/v1/messages", parts),
    "many-prompts": (
        COMPLETION,
        lambda size: {"prompt": [*(prose(size // 1023 - 3) for _ in range(1023)), [-1]]},
    ),
    "tools": (CHAT, tools),
    "empty-objects": (CHAT, lambda size: user("Hello") | {"unknown": [{}] * (size // 3)}),
    "tokenize": ("/tokenize", lambda size: {"prompt": csv(size), "return_token_strs": True}),
    "detokenize": ("/detokenize", lambda size: {"tokens": ids(size // 4)}),
}


def encode(value: object) -> bytes:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode()


def mebibytes(server: Server, name: str) -> float:
    status = Path(f"/proc/{server.pid}/status").read_text()
    return int(status.split(f"{name}:")[1].split()[0]) / 1024


def measure(server: Server, path: str, content: bytes) -> tuple[int, float, float, float]:
    """The status, and the seconds of CPU time, of wall time and of the longest stall."""
    process, stall = psutil.Process(server.pid), 0.0
    cpu, started = sum(process.cpu_times()[:2]), time.perf_counter()
    with ThreadPoolExecutor(1) as pool:
        sent = pool.submit(
            server.http.post, path, content=content, headers={"content-type": "application/json"}
        )
        while wait([sent], timeout=0.05).not_done:
            asked = time.perf_counter()
            server.http.get("/health")
            stall = max(stall, time.perf_counter() - asked)
    return sent.result().status_code, sum(process.cpu_times()[:2]) - cpu, time.perf_counter() - started, stall


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--shapes", default=",".join(SHAPES))
    parser.add_argument("--sizes", default=f"160000,1600000,{BODY_LIMIT}")
    options = parser.parse_args()
    random.seed(0)
    print("| Shape | Bytes | Status | Added MiB | CPU s | Wall s | Stall s |\n|---|---|---|---|---|---|---|")
    for shape in options.shapes.split(","):
        path, build = SHAPES[shape]
        with serving(options.model, "--max-context", "512") as server:
            server.http.post(CHAT, json=user("Hello") | {"max_tokens": 1}).raise_for_status()
            idle = mebibytes(server, "VmRSS")
            Path(f"/proc/{server.pid}/clear_refs").write_text("5")  # resets the peak
            for size in sorted(map(int, options.sizes.split(","))):
                content = encode(build(size * 99 // 100) | {"max_tokens": 1})
                status, cpu, wall, stall = measure(server, path, content)
                added = mebibytes(server, "VmHWM") - idle
                figures = f"{added:.0f} | {cpu:.2f} | {wall:.2f} | {stall:.2f}"
                print(f"| {shape} | {len(content):,} | {status} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
