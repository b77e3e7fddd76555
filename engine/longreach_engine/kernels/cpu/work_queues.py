"""Work stealing over numbered jobs. Each thread has a queue, which is an equal range of them."""

import numpy as np
from numpy.typing import NDArray

from longreach_engine.kernels.cpu.compiler import routine
from longreach_engine.kernels.cpu.instructions import CACHE_LINE
from longreach_engine.kernels.cpu.vectors import address, fetch_add

type Queues = NDArray[np.int64]  # [threads, QUEUE_STRIDE]; a row begins with its count of jobs taken

QUEUE_STRIDE = CACHE_LINE // 8
NO_JOB = -1
_QUEUES_VISITED = 4  # by each thread; with many threads, stealing from all would cost more than it saves


@routine
def reset_queues(queues: Queues) -> None:
    for queue in range(len(queues)):
        queues[queue, 0] = 0


@routine
def take_job(queues: Queues, jobs: int, thread: int, drained: int) -> tuple[int, int]:
    """A thread drains its own queue, and then those of the next few threads.

    Returns a job or NO_JOB, and the number of queues that it has drained, to be passed to the next call.
    """
    threads = len(queues)
    for visit in range(drained, min(threads, _QUEUES_VISITED)):
        queue = (thread + visit) % threads
        job = queue * jobs // threads + fetch_add(address(queues[queue]), 1)
        if job < (queue + 1) * jobs // threads:
            return job, visit
    return NO_JOB, threads
