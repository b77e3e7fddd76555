"""The order in which cached entries are evicted: a segmented LRU. Every operation is O(1) for each entry.

*Expendable* entries go first. Then go *probationary* ones, which have been used once, so that a scan of
one-off prompts cannot flush the *protected* ones, which have had a hit. Entries *pinned* by a request's `ttl`
go last. A sequence releases its entries from its end, so a prefix loses its tail before its head.
"""

import heapq
import math
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence

from longreach_engine.cache.entries import Entry

_PROTECTED_SHARE = 0.75  # of all pages; the rest lets new prefixes stay long enough to get a hit
_PINNED_SHARE = 0.5


class Evictor:
    def __init__(self, pages: int, now: Callable[[], float] = time.monotonic) -> None:
        self._pages, self._now = pages, now
        # Each segment maps its cached entries to when they were last used, oldest first.
        self._segments = [OrderedDict[Entry, float]() for _ in range(4)]
        self._expendable_lru, self._probation_lru, self._protected_lru, self._pinned_lru = self._segments
        self._protected_lru_pages = self._pinned_pages = 0
        # These cover entries that are in use too, and decide which segment each joins when it is released.
        self._protected: set[Entry] = set()
        self._pinned_until: dict[Entry, int] = {}  # a deadline in whole seconds
        self._pinned_by_deadline: dict[int, dict[Entry, None]] = {}  # ordered sets, a prefix's tail first
        self._deadline_heap: list[int] = []
        self._eviction_ages: list[float] = []

    @property
    def pinned(self) -> int:
        """In pages."""
        self._expire_pins()
        return self._pinned_pages

    def add(self, entry: Entry, last_used: float | None = None) -> None:
        if entry in self._pinned_until:
            segment = self._pinned_lru
        elif entry in self._protected:
            segment = self._protected_lru
            self._protected_lru_pages += len(entry.pages)
        else:
            segment = self._expendable_lru if entry.expendable else self._probation_lru
        segment[entry] = self._now() if last_used is None else last_used
        while self._protected_lru_pages > _PROTECTED_SHARE * self._pages:
            demoted, demoted_last_used = self._protected_lru.popitem(last=False)
            self._protected_lru_pages -= len(demoted.pages)
            self._probation_lru[demoted] = demoted_last_used
            self._protected.remove(demoted)

    def remove(self, entry: Entry) -> None:
        """The entry is in use again."""
        if entry in self._protected_lru:
            self._protected_lru_pages -= len(entry.pages)
        for segment in self._segments:
            if entry in segment:
                del segment[entry]
                break

    def forget(self, entry: Entry) -> None:
        self.remove(entry)
        self._protected.discard(entry)
        self._unpin(entry)

    def next_victim(self) -> Entry:
        self._expire_pins()
        entry, last_used = next(iter(next(filter(None, self._segments)).items()))
        if not entry.expendable:
            self._eviction_ages.append(self._now() - last_used)
        return entry

    def take_eviction_ages(self) -> list[float]:
        """For each entry evicted since the last call, how many seconds it had been unused."""
        ages, self._eviction_ages = self._eviction_ages, []
        return ages

    def protect(self, in_use: Iterable[Entry]) -> None:
        self._protected.update(in_use)

    def is_wanted(self, entry: Entry) -> bool:
        return entry in self._protected or entry in self._pinned_until

    def pin(self, in_use: Sequence[Entry], seconds: float) -> int:
        """Pin as many of the first entries as the pinned share allows, and return how many."""
        room, count = int(_PINNED_SHARE * self._pages) - self.pinned, 0
        for entry in in_use:
            room -= 0 if entry in self._pinned_until else len(entry.pages)
            if room < 0:
                break
            count += 1
        deadline = math.ceil(self._now() + seconds)
        if deadline not in self._pinned_by_deadline:
            self._pinned_by_deadline[deadline] = {}
            heapq.heappush(self._deadline_heap, deadline)
        for entry in reversed(in_use[:count]):
            if self._pinned_until.get(entry, 0) <= deadline:
                self._unpin(entry)
                self._pinned_until[entry] = deadline
                self._pinned_by_deadline[deadline][entry] = None
                self._pinned_pages += len(entry.pages)
        return count

    def _unpin(self, entry: Entry) -> None:
        if entry in self._pinned_until:
            del self._pinned_by_deadline[self._pinned_until.pop(entry)][entry]
            self._pinned_pages -= len(entry.pages)

    def _expire_pins(self) -> None:
        while self._deadline_heap and self._deadline_heap[0] <= self._now():
            for entry in self._pinned_by_deadline.pop(heapq.heappop(self._deadline_heap)):
                del self._pinned_until[entry]
                self._pinned_pages -= len(entry.pages)
                if entry in self._pinned_lru:
                    self.add(entry, self._pinned_lru.pop(entry))
