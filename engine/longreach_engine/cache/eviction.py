"""The order in which cached pages are evicted: a segmented LRU. Every operation is O(1) for each page.

*Probationary* pages, which have been used once, go first, so that a scan of one-off prompts cannot flush
the *protected* ones, which have had a hit. Pages *pinned* by a request's `ttl` go last. A page's ancestors
are protected or pinned whenever it is, and are released after it, so they always outlast it.
"""

import heapq
import math
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence

_PROTECTED_SHARE = 0.75  # of all pages; the rest lets new prefixes stay long enough to get a hit
_PINNED_SHARE = 0.5


class Evictor:
    def __init__(self, pages: int, now: Callable[[], float] = time.monotonic) -> None:
        self._pages, self._now = pages, now
        # Each segment maps its cached pages to when they were last used, oldest first.
        self._probation_lru, self._protected_lru, self._pinned_lru = (
            OrderedDict[int, float]() for _ in range(3)
        )
        self._segments = self._probation_lru, self._protected_lru, self._pinned_lru
        # These cover pages that are in use too, and decide which segment each joins when it is released.
        self._protected: set[int] = set()
        self._pinned_until: dict[int, int] = {}  # a deadline in whole seconds
        self._pinned_by_deadline: dict[int, dict[int, None]] = {}  # ordered sets, with a prefix's tail first
        self._deadline_heap: list[int] = []
        self._eviction_ages: list[float] = []

    def __len__(self) -> int:
        return sum(map(len, self._segments))

    @property
    def pinned(self) -> int:
        self._expire_pins()
        return len(self._pinned_until)

    def add(self, page: int, last_used: float | None = None) -> None:
        if page in self._pinned_until:
            segment = self._pinned_lru
        elif page in self._protected:
            segment = self._protected_lru
        else:
            segment = self._probation_lru
        segment[page] = self._now() if last_used is None else last_used
        if len(self._protected_lru) > _PROTECTED_SHARE * self._pages:
            demoted, demoted_last_used = self._protected_lru.popitem(last=False)
            self._probation_lru[demoted] = demoted_last_used
            self._protected.remove(demoted)

    def remove(self, page: int) -> None:
        for segment in self._segments:
            segment.pop(page, None)

    def evict(self) -> int:
        self._expire_pins()
        page, last_used = next(segment for segment in self._segments if segment).popitem(last=False)
        self._protected.discard(page)
        self._unpin(page)
        self._eviction_ages.append(self._now() - last_used)
        return page

    def take_eviction_ages(self) -> list[float]:
        """For each page evicted since the last call, how many seconds it had been unused."""
        ages, self._eviction_ages = self._eviction_ages, []
        return ages

    def protect(self, prefix: Sequence[int]) -> None:
        """`prefix` is the first pages of a running sequence."""
        self._protected.update(prefix)

    def pin(self, prefix: Sequence[int], seconds: float) -> int:
        """Pin as many of a running sequence's first pages as the pinned share allows, and return how many."""
        room = int(_PINNED_SHARE * self._pages) - self.pinned
        count = min(len(prefix), room + sum(page in self._pinned_until for page in prefix))
        deadline = math.ceil(self._now() + seconds)
        if deadline not in self._pinned_by_deadline:
            self._pinned_by_deadline[deadline] = {}
            heapq.heappush(self._deadline_heap, deadline)
        for page in reversed(prefix[:count]):
            if self._pinned_until.get(page, 0) <= deadline:
                self._unpin(page)
                self._pinned_until[page] = deadline
                self._pinned_by_deadline[deadline][page] = None
        return count

    def _unpin(self, page: int) -> None:
        if page in self._pinned_until:
            del self._pinned_by_deadline[self._pinned_until.pop(page)][page]

    def _expire_pins(self) -> None:
        while self._deadline_heap and self._deadline_heap[0] <= self._now():
            for page in self._pinned_by_deadline.pop(heapq.heappop(self._deadline_heap)):
                del self._pinned_until[page]
                if page in self._pinned_lru:
                    self.add(page, self._pinned_lru.pop(page))
