"""The page allocator: reference counts, and which page is handed out next. Every operation is O(1)."""

from longreach_engine.cache.eviction import Evictor


class PageAllocator:
    """A page is *in use* by sequences, *cached* (unreferenced, but evictable only on demand), or *free*."""

    def __init__(self, pages: int) -> None:
        self.pages, self.evictor = pages, Evictor(pages)
        self._ref_counts: dict[int, int] = {}
        self._free: list[int] = []
        self._first_untouched = 0  # pages from here on have never been written, and so take no memory

    @property
    def in_use(self) -> int:
        return len(self._ref_counts)

    @property
    def available(self) -> int:
        return self.pages - self.in_use

    def is_in_use(self, page: int) -> bool:
        return page in self._ref_counts

    def allocate(self) -> int:
        """A page for new content. A cached one is evicted only when none is free."""
        if self._free:
            page = self._free.pop()
        elif self._first_untouched < self.pages:
            page = self._first_untouched
            self._first_untouched += 1
        else:
            page = self.evictor.evict()
        self._ref_counts[page] = 1
        return page

    def share(self, page: int) -> None:
        """Add a reference to a page that is in use or cached."""
        if page not in self._ref_counts:
            self.evictor.remove(page)
        self._ref_counts[page] = self._ref_counts.get(page, 0) + 1

    def release(self, page: int, cache: bool) -> None:
        """Drop a reference. After the last, the page is cached if `cache` is set, and otherwise free."""
        self._ref_counts[page] -= 1
        if self._ref_counts[page] == 0:
            del self._ref_counts[page]
            if cache:
                self.evictor.add(page)
            else:
                self._free.append(page)
