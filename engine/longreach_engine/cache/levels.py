"""KV offloading: the cache's lower levels (host memory and disk), and the threads that move pages.

Nothing here makes a step wait. A page is saved without holding a reference to it: it is copied, and the
copy is used only if the page was not evicted meanwhile. A page is restored into one that its sequence holds.
"""

import hashlib
import logging
import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple, Protocol

from longreach_engine.cache.entries import Entry
from longreach_engine.cache.page_table import PageTable
from longreach_engine.cache.restore import THREADS_PER_RESTORE, PageLoad, Restore
from longreach_engine.cache.uniform_pages import UniformPages
from longreach_engine.plan import PageStorage

_RESTORE_THREADS = 4 * THREADS_PER_RESTORE  # so that a short restore need not wait for a long one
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


class Placed(NamedTuple):
    """An entry, and its place in a sequence."""

    span: int
    group: int
    entry: Entry


class LowerLevels:
    """A level stores each page of an entry under a name of its own."""

    def __init__(
        self, storage: PageStorage, levels: Sequence[Level] = (), uniform: UniformPages | None = None
    ) -> None:
        """`levels` has the fastest first."""
        self.storage, self.levels, self._uniform = storage, levels, uniform
        self._restore_pool, self._save_thread = ThreadPoolExecutor(_RESTORE_THREADS), ThreadPoolExecutor(1)
        self._queue_slots = threading.Semaphore(_MAX_QUEUED_JOBS)

    def has(self, table: PageTable, span: int, group: int) -> bool:
        if all(any(name in level for level in self.levels) for name in _page_names(table, span, group)):
            return True
        uniform = self._uniform
        return uniform is not None and _span_name(table, uniform.scope(table.scope), span) in uniform.disk

    def restore(self, table: PageTable, entries: list[Placed]) -> Restore:
        loads, uniform = [], self._uniform
        for span, group, entry in sorted(entries, key=lambda placed: placed.span):
            tokens = table.span_tokens(span)
            uniform_name = _span_name(table, uniform.scope(table.scope), span) if uniform else None
            for index, name in enumerate(_page_names(table, span, group)):
                read = partial(self._read, name, tokens, uniform_name, group, index)
                loads.append(PageLoad(span, entry.pages[index], read))
        self.storage.fence()
        return Restore(self.storage, loads, self._restore_pool)

    def _read(
        self, name: str, tokens: bytes, uniform_name: str | None, group: int, index: int
    ) -> tuple[str, memoryview] | None:
        for level in self.levels:
            if name in level and (data := level.get(name, tokens)):
                return level.name, data
        if self._uniform and uniform_name and (data := self._uniform.get(uniform_name, tokens, group, index)):
            return self._uniform.disk.name, data
        return None

    def save(self, table: PageTable, placed: Placed) -> None:
        """Save an entry of the index in the background, to the levels that lack it."""
        if self.levels:
            self._save(table, placed, _page_names(table, placed.span, placed.group))

    def keep(self, table: PageTable, entries: list[Placed]) -> None:
        """Mark a sequence's entries as used, and save those that a level is missing."""
        if not (self.levels and entries):
            return
        names = [_page_names(table, placed.span, placed.group) for placed in entries]
        for level in self.levels:  # last first, so that a prefix's tail is evicted before its head
            self._submit(level.touch, [name for own in reversed(names) for name in own])
        for placed, own in zip(entries, names, strict=True):
            self._save(table, placed, own)

    def _save(self, table: PageTable, placed: Placed, names: list[str]) -> None:
        span, _, entry = placed

        def write(name: str, page: int, tokens: bytes) -> None:
            levels = self._levels_missing(name, span)
            # An entry leaves the index before its pages are reused, and never returns.
            if levels and entry.node and (data := self.storage.read(page)) and entry.node:
                for level in levels:
                    level.put(name, tokens, data)

        for name, page in zip(names, entry.pages, strict=True):
            if self._levels_missing(name, span):
                self._submit(write, name, page, table.span_tokens(span))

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

    def _levels_missing(self, name: str, span: int) -> list[Level]:
        """A level takes no page past its capacity, since that would evict the same prefix's first pages."""
        return [level for level in self.levels if span < level.capacity and name not in level]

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


def _span_name(table: PageTable, scope: bytes, span: int) -> str:
    """A chained SHA-256. It is the same in every run, and does not reveal the scope's API key or salt."""
    names = table.names.setdefault(scope, [])
    for position in range(len(names), span + 1):
        parent = b"page:" + names[-1].encode() if position else b"scope:" + scope
        names.append(hashlib.sha256(parent + table.span_tokens(position)).hexdigest())
    return names[span]


def _page_names(table: PageTable, span: int, group: int) -> list[str]:
    name = _span_name(table, table.scope, span)
    if not group:
        return [name]
    pages = range(table.groups[group].entry_pages)
    return [hashlib.sha256(f"{name}:{group}:{page}".encode()).hexdigest() for page in pages]
