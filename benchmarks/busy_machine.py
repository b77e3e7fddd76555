"""Measure decode and prefill on an idle machine, and beside one busy process. It starts its own servers.

python benchmarks/busy_machine.py [CHECKOUT]

Given another checkout of Longreach, the two take turns, and their logprobs must be the same to the bit.
"""

import os
import signal
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from statistics import median

from harness import SMALL_MODEL, Completion, Server, complete_greedily, random_tokens, serving

ROUNDS = 5
PROMPT_TOKENS, REPLY_TOKENS = 512, 32
FLAGS = "--speculation", "none", "--kv-memory", "512MiB"
PAUSE = 0.1  # seconds, for the last server's threads to stop spinning
SPIN = "import signal\nsignal.alarm(60)\nprint(flush=True)\nwhile True: pass"  # the alarm ends an orphan


@contextmanager
def busy_process() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", SPIN], stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            yield
        finally:
            process.kill()


def measure(servers: dict[str, Server]) -> None:
    results: dict[tuple[str, bool], list[Completion]] = defaultdict(list)
    for server in servers.values():
        complete_greedily(server, random_tokens(PROMPT_TOKENS), 2)
    for turn in range(ROUNDS):
        for busy in (False, True):
            prompt = random_tokens(PROMPT_TOKENS)
            with busy_process() if busy else nullcontext():
                for name in sorted(servers, reverse=turn % 2 == 1):
                    time.sleep(PAUSE)
                    results[name, busy].append(complete_greedily(servers[name], prompt, REPLY_TOKENS))
            assert len({tuple(results[name, busy][-1].logprobs) for name in servers}) == 1
    for name in servers:
        pairs = list(zip(results[name, False], results[name, True], strict=True))
        report(f"{name}, decode", [(idle.decode_rate, busy.decode_rate) for idle, busy in pairs])
        report(
            f"{name}, prefill",
            [(PROMPT_TOKENS / idle.ttft, PROMPT_TOKENS / busy.ttft) for idle, busy in pairs],
        )


def report(name: str, rates: list[tuple[float, float]]) -> None:
    """Each pair is one round's rate on the idle machine, and on the busy one."""
    idle_rate, busy_rate = map(median, zip(*rates, strict=True))
    kept = [busy / idle for idle, busy in rates]
    spread = f"{min(kept):.0%} to {max(kept):.0%}"
    print(f"{name}: {idle_rate:.0f} tok/s idle, {busy_rate:.0f} busy; keeps {median(kept):.0%} ({spread})")


def main(checkout: str | None = None) -> None:
    with ExitStack() as stack:
        servers = {"This checkout": stack.enter_context(serving(SMALL_MODEL, *FLAGS))}
        if checkout:
            os.environ["PYTHONPATH"] = f"{checkout}/engine:{checkout}/server"
            servers[checkout] = stack.enter_context(serving(SMALL_MODEL, *FLAGS))
        measure(servers)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers are ended too
    main(*sys.argv[1:])
