"""Loading a sequence's pages from the lower levels, in the background."""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Executor, wait
from typing import NamedTuple

from longreach_engine.plan import PageStorage

THREADS_PER_RESTORE = 2
_STALL_SECONDS = 10  # if a restore gets no page for this long, the rest is computed

_log = logging.getLogger(__name__)


class PageLoad(NamedTuple):
    span: int
    page: int  # in the KV cache
    read: Callable[
        [], tuple[str, memoryview] | None
    ]  # gives the name of the level that had it, and its bytes


class Restored(NamedTuple):
    levels: dict[int, str]  # where each span that needed a page has come from
    first_missing: int | None  # the first span that lacks one


class Restore:
    """Each thread takes one range of the loads, which are in order of their spans."""

    def __init__(self, storage: PageStorage, loads: list[PageLoad], pool: Executor) -> None:
        self._storage, self._loads = storage, loads
        self._sources = [""] * len(loads)  # the level that each page has come from
        self._write_locks = [threading.Lock() for _ in range(THREADS_PER_RESTORE)]
        self._cancelled, self._last_progress = False, time.monotonic()
        self._jobs = [pool.submit(self._load_range, thread) for thread in range(THREADS_PER_RESTORE)]

    @property
    def done(self) -> bool:
        stalled = time.monotonic() - self._last_progress > _STALL_SECONDS
        return stalled or all(job.done() for job in self._jobs)

    def wait(self, seconds: float) -> None:
        wait(self._jobs, seconds)

    def finish(self) -> Restored:
        """Stop writing pages."""
        self._cancelled = True
        for lock in self._write_locks:
            with lock:  # waits for a write that is under way
                pass
        sources = [(load.span, source) for load, source in zip(self._loads, self._sources, strict=True)]
        return Restored(dict(sources), next((span for span, source in sources if not source), None))

    def _load_range(self, thread: int) -> None:
        count = len(self._loads)
        start, stop = (count * edge // THREADS_PER_RESTORE for edge in (thread, thread + 1))
        try:
            for index in range(start, stop):
                if not self._load_page(index, self._write_locks[thread]):
                    break
        except Exception:
            _log.exception("Restoring a cached prefix failed, so the rest of it is computed.")

    def _load_page(self, index: int, write_lock: threading.Lock) -> bool:
        load = self._loads[index]
        found = load.read()
        with write_lock:
            if self._cancelled or not found:
                return False
            self._storage.write(load.page, found[1])
            self._sources[index], self._last_progress = found[0], time.monotonic()
            return True
