"""An engine whose ranks are threads of the test's own process."""

import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from queue import SimpleQueue

import torch

from longreach_engine import EngineConfig
from longreach_engine.parallel.pages import serve_pages
from longreach_engine.parallel.steps import follower_loop
from longreach_engine.startup.core import load_core
from longreach_engine.startup.model import load_model
from longreach_engine.system.process_groups import ParallelState, ProcessGroup
from support.driving import TEST_DEFAULTS, Driver


class Ended(Exception):
    pass


@dataclass(frozen=True)
class ThreadGroup(ProcessGroup):
    """`handle` has a queue for each pair of ranks."""

    def send_recv(self, sends, receives):
        for peer, tensor in sends.items():
            if tensor.numel():
                assert tensor.is_contiguous()
                self.handle[self.rank, peer].put(tensor.clone())

        def wait():
            for peer, tensor in receives.items():
                if tensor.numel():
                    if (sent := self.handle[peer, self.rank].get(timeout=120)) is None:
                        raise Ended
                    assert (sent.dtype, sent.shape) == (tensor.dtype, tensor.shape)
                    tensor.copy_(sent)

        return wait

    def all_reduce(self, rows):
        torch.as_tensor(rows).copy_(sum(self.all_gather(torch.as_tensor(rows))))
        return rows


@contextmanager
def threaded_ranks(folder, context, tensor, **settings):
    config = EngineConfig(
        str(folder), context_parallel=context, tensor_parallel=tensor, **TEST_DEFAULTS | settings
    )
    count = config.ranks
    links = defaultdict(lambda: {(a, b): SimpleQueue() for a in range(count) for b in range(count)})
    states = [
        ParallelState(
            ThreadGroup(rank, count, links["steps"]),
            ThreadGroup(rank, count, links["pages"]),
            ThreadGroup(rank // tensor, context, links["context", rank % tensor]),
            ThreadGroup(rank % tensor, tensor, links["tensor", rank // tensor]),
            count,
        )
        for rank in range(count)
    ]

    def follower(parallel):
        model = load_model(config, parallel)
        threading.Thread(
            target=quietly, args=(serve_pages, model.runner.kv_cache.pages, parallel.page_group)
        ).start()
        follower_loop(model.runner, model.shape, parallel)

    def quietly(work, *arguments):
        with suppress(Ended):
            work(*arguments)

    with ThreadPoolExecutor(count) as pool:
        jobs = [pool.submit(quietly, follower, parallel) for parallel in states[1:]]
        try:
            yield Driver(load_core(config, states[0]))
        finally:
            for queues in links.values():
                for queue in queues.values():
                    queue.put(None)
            for job in jobs:
                job.result()
