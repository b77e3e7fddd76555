"""The prefix cache. Full pages are found by chained hashes, and part of one more page is reused by a copy.

A hash only finds a candidate. A hit also needs the same tokens and the very same parent page, so a
collision is a miss. A sequence that holds a page also holds its ancestors, and releases them after it.
So a page is always evicted before its parent, and a stored parent id never goes stale.
"""

import json
import secrets
from array import array
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import takewhile
from typing import NamedTuple

import xxhash

from longreach_engine.cache.allocator import PageAllocator
from longreach_engine.cache.levels import LowerLevels
from longreach_engine.cache.page_table import PageTable
from longreach_engine.cache.partial_hits import Parent, PartialHitIndex
from longreach_engine.config import PAGE_SIZE

_EVICTED_HASHES_PER_PAGE = 8  # how many evicted hashes are remembered, for each page of the cache


class _Content(NamedTuple):
    hash: bytes | None  # a page that is not full has none
    parent: Parent
    tokens: bytes


def _parent(table: PageTable, index: int, pages: Sequence[int]) -> Parent:
    return pages[index - 1] if index else table.scope


def _content(table: PageTable, index: int, pages: Sequence[int]) -> _Content:
    return _Content(table.hashes[index], _parent(table, index, pages), table.page_tokens(index))


class PrefixCache:
    def __init__(
        self,
        pages: int,
        identity: str,
        lower: LowerLevels,
        digest: Callable[[bytes], bytes] | None = None,
        page_size: int = PAGE_SIZE,
    ) -> None:
        """`identity` is a hash of the weights, position rule and KV dtype that fill these pages."""
        self.allocator, self.lower, self.page_size = PageAllocator(pages), lower, page_size
        self._identity = identity
        self._digest = digest or partial(xxhash.xxh3_128_digest, seed=secrets.randbits(64))
        self._page_by_hash: dict[bytes, int] = {}
        self._contents: dict[int, _Content] = {}
        self._partial_hits = PartialHitIndex()
        self._evicted_hashes: OrderedDict[bytes, None] = OrderedDict()

    def new_page_table(self, tokens: "array[int]", tier: int, namespace: tuple[str, ...]) -> PageTable:
        scope = json.dumps({"model": self._identity, "tier": tier, "namespace": namespace})
        return PageTable(scope.encode(), tokens, self.page_size)

    def hashes(self, table: PageTable, count: int | None = None) -> list[bytes]:
        """The hashes of all full pages, or at least of the first `count`. Each is computed once."""
        for index in range(len(table.hashes), count or len(table.tokens) // self.page_size):
            parent = b"page:" + table.hashes[-1] if index else b"scope:" + table.scope
            table.hashes.append(self._digest(parent + table.page_tokens(index)))
        return table.hashes

    def match(self, table: PageTable) -> list[int]:
        """The pages of the longest cached prefix."""
        hits: list[int] = []
        for index in range(table.reusable):
            page = self._page_by_hash.get(self.hashes(table, index + 1)[index])
            if page is None or self._contents[page] != _content(table, index, hits):
                break
            hits.append(page)
        return hits

    def count_cached(self, table: PageTable, at_most: int, where: Callable[[int], bool] | None = None) -> int:
        """How many leading pages are cached, by bisection on hashes alone.

        With `where`, only such pages count. If it holds for a page, it must hold for the page's parent.
        """

        def is_missing(page_hash: bytes) -> bool:
            page = self._page_by_hash.get(page_hash)
            return page is None or (where is not None and not where(page))

        return bisect_left(self.hashes(table), True, hi=at_most, key=is_missing)

    def count_evicted(self, table: PageTable, first: int) -> int:
        """How many pages from index `first` on would have hit in a larger cache."""
        hashes = self.hashes(table)[first : table.reusable]
        return sum(1 for _ in takewhile(self._evicted_hashes.__contains__, hashes))

    def allocate(self, table: PageTable, hits: list[int]) -> bool:
        """Fill an empty table with its hits and then new pages. If they do not all fit, change nothing."""
        already_in_use = sum(map(self.allocator.is_in_use, hits))
        if table.pages_needed() - already_in_use > self.allocator.available:
            return False
        for page in hits:
            self.allocator.share(page)
        table.pages.extend(hits)
        table.published = len(hits)
        table.reused = len(hits) + self.count_evicted(table, len(hits))
        return self.grow(table)

    def copy_partial_hit(self, table: PageTable) -> int:
        """Copy the best partial hit into the page after the full hits. Returns how many tokens it covers."""
        index = table.published
        tokens = table.page_tokens(index, len(table.tokens) - 1)
        shared, source = self._partial_hits.best_match(_parent(table, index, table.pages), tokens)
        if shared:
            self.lower.storage.copy(source, table.pages[index])
        return shared

    def grow(self, table: PageTable, lookahead: int = 0) -> bool:
        """Give a slot to every token and to `lookahead` more. If they do not all fit, change nothing."""
        missing = table.pages_needed(lookahead) - len(table.pages)
        if missing > self.allocator.available:
            return False
        for _ in range(missing):
            page = self.allocator.allocate()
            if page in self._contents:
                self._remove_from_index(page)
            table.pages.append(page)
        return True

    def publish(self, table: PageTable, computed: int) -> None:
        """Add the pages that the first `computed` tokens fill to the index, so that others can hit them."""
        for index in range(table.published, computed // self.page_size):
            self.hashes(table)
            content, own = _content(table, index, table.pages), table.pages[index]
            page = self._page_by_hash.setdefault(table.hashes[index], own)
            if page == own:
                self._add_to_index(own, content)
                self._offload(table, index)
            elif self._contents[page] == content:  # another sequence wrote the same page first
                self.allocator.share(page)
                self.allocator.release(own, cache=False)
                table.pages[index] = page
            else:
                return  # a hash collision: this page and those after it stay private
            table.published += 1

    def pin(self, table: PageTable, seconds: float) -> int:
        """Pin the published pages for a time, as far as there is room. Returns how many tokens are pinned."""
        return self.page_size * self.allocator.evictor.pin(table.pages[: table.published], seconds)

    def free(self, table: PageTable, computed: int = 0) -> None:
        """Release the pages, last first, so that a prefix's tail is evicted before its head."""
        index, partial_tokens = divmod(computed, self.page_size)
        if partial_tokens and index == table.published:
            tail = _Content(None, _parent(table, index, table.pages), table.page_tokens(index, computed))
            already_cached, _ = self._partial_hits.best_match(tail.parent, tail.tokens)
            if already_cached < partial_tokens:
                self._add_to_index(table.pages[index], tail)
        for missing in self.lower.touch(table):
            self._offload(table, missing)
        self.allocator.evictor.protect(table.pages[: min(table.reused, table.published)])
        while table.pages:
            page = table.pages.pop()
            self.allocator.release(page, cache=page in self._contents)
        table.published = 0

    def _offload(self, table: PageTable, index: int) -> None:
        page = table.pages[index]
        content = self._contents[page]
        self.lower.save(table, index, is_intact=lambda: self._contents.get(page) is content)

    def _add_to_index(self, page: int, content: _Content) -> None:
        self._contents[page] = content
        self._partial_hits.add(content.parent, content.tokens, page)

    def _remove_from_index(self, page: int) -> None:
        page_hash, parent, tokens = self._contents.pop(page)
        self._partial_hits.remove(parent, tokens, page)
        if page_hash is not None:
            del self._page_by_hash[page_hash]
            self._evicted_hashes[page_hash] = None
            self._evicted_hashes.move_to_end(page_hash)
            if len(self._evicted_hashes) > _EVICTED_HASHES_PER_PAGE * self.allocator.pages:
                self._evicted_hashes.popitem(last=False)
