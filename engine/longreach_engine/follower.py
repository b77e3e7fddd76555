"""The process of every rank but the first: `python -m longreach_engine.follower CONFIG`."""

import json
import signal
import sys
import threading
from contextlib import ExitStack

from longreach_engine.config import EngineConfig
from longreach_engine.errors import StartupError
from longreach_engine.launching import under_torchrun
from longreach_engine.plan import PageMemory


def _report(words: str) -> None:
    if under_torchrun():  # otherwise the leader says it, on the same terminal
        print(f"longreach: {words}", file=sys.stderr)


def serve(config: EngineConfig) -> None:
    from longreach_engine.loading import load_model
    from longreach_engine.parallel.launch import joined, take_own_gpu
    from longreach_engine.parallel.pages import serve_pages
    from longreach_engine.parallel.steps import follow

    def keep_pages(pages: PageMemory, device: str) -> None:
        with pulse.watching():
            if device == "cuda":
                take_own_gpu()  # each thread has its own current device
            serve_pages(pages, world.pages)

    with joined(config, _report, ExitStack()) as (world, pulse):
        model = load_model(config, world)
        memory = model.runner.memory
        threading.Thread(target=keep_pages, args=(memory.pages, model.info.device), daemon=True).start()
        follow(model.decoder, memory, model.shape, world)


if __name__ == "__main__":
    # The leader may want to drain its requests first. When it ends, so does this.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    try:
        serve(EngineConfig(**json.loads(sys.argv[1])))
    except StartupError as error:
        sys.exit(f"longreach: {error}")
