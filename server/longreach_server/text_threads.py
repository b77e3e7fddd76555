"""The threads that keep parsing, templating, tokenizing and grammar checks off the event loop."""

import asyncio
import math
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from longreach_engine.system.host import usable_cores
from longreach_server.fair_shares import Slots
from longreach_server.text.cancellation import Cancelled, cancelled_by, stop_if_cancelled

SHORT_BODY = 64 << 10  # bytes
_MEDIUM_THREADS = 2 if usable_cores() > 4 else 1  # on few cores, a second one would only stall the engine
# By the largest body. Each size has threads of its own, so a short request never waits behind a long one.
_THREADS_PER_TENANT = {8 << 10: 4, SHORT_BODY: _MEDIUM_THREADS, 1 << 20: _MEDIUM_THREADS, math.inf: 1}


class TextThreads:
    def __init__(self) -> None:
        self._slots = {size: Slots(threads) for size, threads in _THREADS_PER_TENANT.items()}
        # A pool for each size, since the allocator keeps a thread's freed memory for that thread.
        self._pools = {size: ThreadPoolExecutor(slots.count) for size, slots in self._slots.items()}

    async def run[Result](
        self, work: Callable[[], Result], tenant: str, body_size: int, hung_up: "asyncio.Future[Any]"
    ) -> Result:
        """Once `hung_up` is done, this raises `Cancelled`, but not before the work has stopped."""
        size = next(size for size in self._slots if body_size <= size)
        cancelled = threading.Event()

        def run_until_cancelled() -> Result:
            with cancelled_by(cancelled):
                stop_if_cancelled()
                return work()

        turn = self._slots[size].request(tenant)
        try:
            if not turn.done():
                await asyncio.wait([turn, hung_up], return_when=asyncio.FIRST_COMPLETED)
            if hung_up.done():
                raise Cancelled
            hung_up.add_done_callback(lambda _: cancelled.set())
            return await asyncio.get_running_loop().run_in_executor(self._pools[size], run_until_cancelled)
        finally:
            cancelled.set()
            self._slots[size].release(tenant, turn)
