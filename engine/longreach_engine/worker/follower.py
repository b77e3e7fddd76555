"""The process of every rank but the leader: `python -m longreach_engine.worker.follower CONFIG`."""

import json
import sys
import threading
from contextlib import ExitStack

from longreach_engine.config import EngineConfig
from longreach_engine.errors import StartupError
from longreach_engine.plan import PageStorage
from longreach_engine.system import host
from longreach_engine.system.processes import ignore_stop_signals, under_torchrun, use_unnamed_semaphores


def _report_error(message: str) -> None:
    if under_torchrun():  # otherwise the leader prints it, on the same terminal
        print(f"longreach: {message}", file=sys.stderr)


def serve(config: EngineConfig) -> None:
    # These take seconds to import, so signals are set up first.
    from longreach_engine.parallel.launch import init_distributed, set_cuda_device
    from longreach_engine.parallel.pages import serve_pages
    from longreach_engine.parallel.steps import follower_loop
    from longreach_engine.startup.model import load_model

    def page_thread(pages: PageStorage, device: str) -> None:
        with heartbeat.exit_all_on_error():
            if device == "cuda":
                set_cuda_device()  # each thread has its own current device
            serve_pages(pages, parallel.page_group)

    with init_distributed(config, _report_error, ExitStack()) as (parallel, heartbeat):
        model = load_model(config, parallel)
        kv_cache = model.runner.kv_cache
        threading.Thread(target=page_thread, args=(kv_cache.pages, model.info.device), daemon=True).start()
        follower_loop(model.runner, model.shape, parallel)


if __name__ == "__main__":
    ignore_stop_signals()
    use_unnamed_semaphores()
    host.keep_freed_memory(host.STEP_BLOCK_BYTES)
    host.shorten_openmp_spinning()
    try:
        serve(EngineConfig(**json.loads(sys.argv[1])))
    except StartupError as error:
        sys.exit(f"longreach: {error}")
