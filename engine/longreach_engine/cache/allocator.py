"""The page allocator: entries, their reference counts, and which pages are handed out next."""

from array import array
from collections.abc import Callable

from longreach_engine.cache.entries import Entry
from longreach_engine.cache.eviction import Evictor


class PageAllocator:
    """A page is *in use* by sequences, *cached* (unreferenced, but evictable only on demand), or *free*."""

    def __init__(self, pages: int, evict: Callable[[Entry], None]) -> None:
        """`evict` must take an entry out of the index, and `discard` it."""
        self.pages, self.evictor, self._evict = pages, Evictor(pages), evict
        self.in_use = 0
        self._free = array("i")
        self._first_untouched = 0  # pages from here on have never been written, and so take no memory

    @property
    def available(self) -> int:
        return self.pages - self.in_use

    @property
    def cached(self) -> int:
        return self._first_untouched - len(self._free) - self.in_use

    def allocate(self, size: int) -> Entry:
        """An entry of that many pages. Cached ones are evicted only when too few are free."""
        while len(self._free) + self.pages - self._first_untouched < size:
            self._evict(self.evictor.next_victim())
        pages = self._free[-size:]
        del self._free[-size:]
        if untouched := size - len(pages):
            pages.extend(range(self._first_untouched, self._first_untouched + untouched))
            self._first_untouched += untouched
        self.in_use += size
        return Entry(pages)

    def share(self, entry: Entry) -> Entry:
        """Add a reference to an entry that is in use or cached."""
        if not entry.references:
            self.evictor.remove(entry)
            self.in_use += len(entry.pages)
        entry.references += 1
        return entry

    def release(self, entry: Entry) -> None:
        """Drop a reference. After the last, the entry is cached if it is in the index, and otherwise free."""
        entry.references -= 1
        if not entry.references:
            self.in_use -= len(entry.pages)
            if entry.node:
                self.evictor.add(entry)
            else:
                self._free += entry.pages

    def discard(self, entry: Entry) -> None:
        """Free a cached entry."""
        self.evictor.forget(entry)
        self._free += entry.pages
