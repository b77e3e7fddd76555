"""KV offloading: the cache's lower levels (host memory and disk), and the threads that move pages.

Nothing here makes a step wait. A page is saved without holding a reference to it: it is copied, and the
copy is used only if the page was not evicted meanwhile. A page is restored into one that its sequence holds.
"""

import hashlib
import logging
import threading
import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor, wait
from itertools import takewhile
from typing import NamedTuple, Protocol

from longreach_engine.cache.page_table import PageTable
from longreach_engine.plan import PageStorage

_THREADS_PER_RESTORE = 2
_RESTORE_THREADS = 4 * _THREADS_PER_RESTORE  # so that a short restore need not wait for a long one
_STALL_SECONDS = 10  # if a restore gets no page for this long, the rest is computed
_MAX_QUEUED_JOBS = 1 << 15  # past this the levels are too slow, and pages go unsaved

_log = logging.getLogger(__name__)


class Level(Protocol):
    """A store of pages by name. `put` and `touch` are called from one thread, and the rest from any."""

    name: str

    @property
    def capacity(self) -> int:
        """How many pages it can hold; 0 while it cannot be written."""

    @property
    def size(self) -> int:
        """Bytes in use."""

    def __contains__(self, name: str) -> bool: ...

    def get(self, name: str, tokens: bytes) -> memoryview | None:
        """The page's KV, if it is here and was stored with these tokens."""

    def put(self, name: str, tokens: bytes, data: memoryview) -> None: ...

    def touch(self, names: Sequence[str]) -> None:
        """Mark those that are here as just used, the last as the most recent."""

    def refresh(self) -> None:
        """Catch up with what other programs have deleted."""


class HostLevel:
    """An LRU of pages in host memory, beneath a GPU."""

    name = "host"

    def __init__(self, size: int, page_bytes: int) -> None:
        self.capacity, self._page_bytes = size // page_bytes, page_bytes
        self._entries: OrderedDict[str, tuple[bytes, memoryview]] = OrderedDict()

    @property
    def size(self) -> int:
        return len(self._entries) * self._page_bytes

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def get(self, name: str, tokens: bytes) -> memoryview | None:
        stored_tokens, data = self._entries.get(name, (None, None))
        return data if stored_tokens == tokens else None

    def put(self, name: str, tokens: bytes, data: memoryview) -> None:
        if len(self._entries) >= self.capacity:
            self._entries.popitem(last=False)
        self._entries[name] = tokens, data

    def touch(self, names: Sequence[str]) -> None:
        for name in filter(self._entries.__contains__, names):
            self._entries.move_to_end(name)

    def refresh(self) -> None:
        """No other program can change host memory."""


class _Entry(NamedTuple):
    name: str
    tokens: bytes
    page: int  # in the KV cache


class Restore:
    """Loading a sequence's pages from the lower levels, in the background. Each thread takes one range."""

    def __init__(
        self, levels: Sequence[Level], storage: PageStorage, entries: list[_Entry], pool: Executor
    ) -> None:
        self._levels, self._storage, self._entries = levels, storage, entries
        self._sources = [""] * len(entries)  # the level that each page has come from
        self._write_locks = [threading.Lock() for _ in range(_THREADS_PER_RESTORE)]
        self._cancelled, self._last_progress = False, time.monotonic()
        self._jobs = [pool.submit(self._load_range, thread) for thread in range(_THREADS_PER_RESTORE)]

    @property
    def done(self) -> bool:
        stalled = time.monotonic() - self._last_progress > _STALL_SECONDS
        return stalled or all(job.done() for job in self._jobs)

    def wait(self, seconds: float) -> None:
        wait(self._jobs, seconds)

    def finish(self) -> Counter[str]:
        """Stop writing pages. Returns how many came from each level, up to the first that is missing."""
        self._cancelled = True
        for lock in self._write_locks:
            with lock:  # waits for a write that is under way
                pass
        return Counter(takewhile(bool, self._sources))

    def _load_range(self, thread: int) -> None:
        count = len(self._entries)
        start, stop = (count * edge // _THREADS_PER_RESTORE for edge in (thread, thread + 1))
        try:
            for index in range(start, stop):
                if not self._load_page(index, self._write_locks[thread]):
                    break
        except Exception:
            _log.exception("Restoring a cached prefix failed, so the rest of it is computed.")

    def _load_page(self, index: int, write_lock: threading.Lock) -> bool:
        name, tokens, page = self._entries[index]
        for level in self._levels:
            if name in level and (data := level.get(name, tokens)):
                with write_lock:
                    if self._cancelled:
                        return False
                    self._storage.write(page, data)
                    self._sources[index], self._last_progress = level.name, time.monotonic()
                    return True
        return False


class LowerLevels:
    def __init__(self, storage: PageStorage, levels: Sequence[Level] = ()) -> None:
        """`levels` has the fastest first."""
        self.storage, self.levels = storage, levels
        self._restore_pool, self._save_thread = ThreadPoolExecutor(_RESTORE_THREADS), ThreadPoolExecutor(1)
        self._queue_slots = threading.Semaphore(_MAX_QUEUED_JOBS)

    def restore(self, table: PageTable) -> Restore | None:
        """Start loading the pages that follow the hits in memory, as far as the levels have them."""
        if not self.levels:
            return None
        entries = []
        for index in range(table.published, table.reusable):
            name = _entry_name(table, index)
            if not any(name in level for level in self.levels):
                break
            entries.append(_Entry(name, table.page_tokens(index), table.pages[index]))
        if not entries:
            return None
        self.storage.fence()
        return Restore(self.levels, self.storage, entries, self._restore_pool)

    def save(self, table: PageTable, index: int, is_intact: Callable[[], bool]) -> None:
        """Save a page in the background. `is_intact` says whether it still holds what it does now."""
        if not (self.levels and self._levels_missing(name := _entry_name(table, index), index)):
            return
        tokens, page = table.page_tokens(index), table.pages[index]

        def write() -> None:
            levels = self._levels_missing(name, index)
            if levels and is_intact() and (data := self.storage.read(page)) and is_intact():
                for level in levels:
                    level.put(name, tokens, data)

        self._submit(write)

    def touch(self, table: PageTable) -> list[int]:
        """Mark the published pages as used, and return the indices of those that a level is missing."""
        if not (self.levels and table.published):
            return []
        names = [_entry_name(table, index) for index in range(table.published)]
        for level in self.levels:
            self._submit(level.touch, names[::-1])  # so that a prefix's tail is evicted before its head
        return [index for index, name in enumerate(names) if self._levels_missing(name, index)]

    @property
    def sizes(self) -> dict[str, int]:
        """Bytes in use, by level."""
        return {level.name: level.size for level in self.levels}

    def refresh(self) -> None:
        """Have the levels catch up with what other programs have deleted, in the background."""
        for level in self.levels:
            self._submit(level.refresh)

    def flush(self, seconds: float) -> None:
        """Wait up to that long for the queued saves."""
        done = threading.Event()
        self._save_thread.submit(done.set)
        done.wait(seconds)

    def _levels_missing(self, name: str, index: int) -> list[Level]:
        """A level takes no page past its capacity, since that would evict the same prefix's first pages."""
        return [level for level in self.levels if index < level.capacity and name not in level]

    def _submit(self, job: Callable[..., None], *arguments: object) -> None:
        def run() -> None:
            try:
                job(*arguments)
            except Exception:
                _log.exception("Saving a cached page failed.")
            finally:
                self._queue_slots.release()

        if self._queue_slots.acquire(blocking=False):
            self._save_thread.submit(run)


def _entry_name(table: PageTable, index: int) -> str:
    """A chained SHA-256. It is the same in every run, and does not reveal the scope's API key or salt."""
    for position in range(len(table.entry_names), index + 1):
        parent = b"page:" + table.entry_names[-1].encode() if position else b"scope:" + table.scope
        table.entry_names.append(hashlib.sha256(parent + table.page_tokens(position)).hexdigest())
    return table.entry_names[index]
