"""The prefix cache: full pages, found again by a chain of hashes, and then the part of one more.

A hash only finds a candidate. A hit also needs the same tokens and the very same parent page, so
a collision is a miss. Whoever holds a page holds its ancestors, and releases them after it; a page
is therefore always evicted before its parent, and a stored parent id never goes stale.
"""

import json
import secrets
from array import array
from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import takewhile
from typing import NamedTuple

import xxhash

from longreach_engine.cache.allocator import Allocator
from longreach_engine.cache.branches import Branches, Parent
from longreach_engine.cache.chain import Chain
from longreach_engine.cache.levels import LowerLevels
from longreach_engine.config import PAGE_SIZE

_REMEMBERED_POOLS = 8  # evicted keys are remembered for this many times the pool's pages


class _Content(NamedTuple):
    key: bytes | None  # a page that is not full has none
    parent: Parent
    tokens: bytes


def _parent(chain: Chain, index: int, pages: Sequence[int]) -> Parent:
    return pages[index - 1] if index else chain.scope


def _content(chain: Chain, index: int, pages: Sequence[int]) -> _Content:
    return _Content(chain.keys[index], _parent(chain, index, pages), chain.page_bytes(index))


class PrefixCache:
    def __init__(
        self,
        pages: int,
        identity: str,
        lower: LowerLevels,
        digest: Callable[[bytes], bytes] | None = None,
        page_size: int = PAGE_SIZE,
    ) -> None:
        """`identity` names the weights, position rule and KV type that fill these pages."""
        self.allocator, self.lower, self.page_size = Allocator(pages), lower, page_size
        self._identity = identity
        self._digest = digest or partial(xxhash.xxh3_128_digest, seed=secrets.randbits(64))
        self._by_key: dict[bytes, int] = {}
        self._contents: dict[int, _Content] = {}
        self._branches = Branches()
        self._evicted: OrderedDict[bytes, None] = OrderedDict()

    def chain(self, tokens: "array[int]", tier: int, namespace: tuple[str, ...]) -> Chain:
        scope = json.dumps({"model": self._identity, "tier": tier, "namespace": namespace})
        return Chain(scope.encode(), tokens, self.page_size)

    def keys(self, chain: Chain, most: int | None = None) -> list[bytes]:
        """The keys of all full pages, or at least of the first `most`. Each is hashed once."""
        for index in range(len(chain.keys), most or len(chain.tokens) // self.page_size):
            parent = b"page:" + chain.keys[-1] if index else b"scope:" + chain.scope
            chain.keys.append(self._digest(parent + chain.page_bytes(index)))
        return chain.keys

    def reusable_keys(self, chain: Chain) -> list[bytes]:
        return self.keys(chain)[: chain.reusable]

    def match(self, chain: Chain) -> list[int]:
        """The cached pages that the chain starts with."""
        hits: list[int] = []
        for index in range(chain.reusable):
            page = self._by_key.get(self.keys(chain, index + 1)[index])
            if page is None or self._contents[page] != _content(chain, index, hits):
                break
            hits.append(page)
        return hits

    def once_cached(self, chain: Chain, first: int) -> int:
        """How many of the chain's pages from `first` on would have hit in a larger pool."""
        return sum(1 for _ in takewhile(self._evicted.__contains__, self.reusable_keys(chain)[first:]))

    def attach(self, chain: Chain, hits: list[int]) -> bool:
        """Give a chain with no pages its hits and new pages for the rest, or nothing if they do not fit."""
        already_held = sum(map(self.allocator.is_held, hits))
        if chain.pages_needed() - already_held > self.allocator.available:
            return False
        for page in hits:
            self.allocator.share(page)
        chain.pages.extend(hits)
        chain.published, chain.proven = len(hits), len(hits) + self.once_cached(chain, len(hits))
        return self.grow(chain)

    def borrow(self, chain: Chain) -> int:
        """Copy into the page after the hits what a cached page shares with it. Returns how many tokens."""
        index = chain.published
        tokens = chain.page_bytes(index, len(chain.tokens) - 1)
        shared, source = self._branches.closest(_parent(chain, index, chain.pages), tokens)
        if shared:
            self.lower.memory.copy(source, chain.pages[index])
        return shared

    def grow(self, chain: Chain, ahead: int = 0) -> bool:
        """Give every token a slot, and `ahead` tokens more, if there is room."""
        missing = chain.pages_needed(ahead) - len(chain.pages)
        if missing > self.allocator.available:
            return False
        for _ in range(missing):
            page = self.allocator.take()
            if page in self._contents:
                self._forget(page)
            chain.pages.append(page)
        return True

    def publish(self, chain: Chain, written: int) -> None:
        """Let others find the pages that the first `written` tokens fill."""
        for index in range(chain.published, written // self.page_size):
            self.keys(chain)
            content, own = _content(chain, index, chain.pages), chain.pages[index]
            page = self._by_key.setdefault(chain.keys[index], own)
            if page == own:
                self._record(own, content)
                self._pass_down(chain, index)
            elif self._contents[page] == content:  # another sequence wrote the same page first
                self.allocator.share(page)
                self.allocator.release(own, keep=False)
                chain.pages[index] = page
            else:
                return  # a collision: this page and those after it stay private
            chain.published += 1

    def keep(self, chain: Chain, seconds: float) -> int:
        """Hold the published pages for a time, as far as the budget allows. Returns their tokens."""
        return self.page_size * self.allocator.idle.keep(chain.pages[: chain.published], seconds)

    def detach(self, chain: Chain, written: int = 0) -> None:
        """Release the pages, last first, so that a tail is evicted before its head."""
        index, rest = divmod(written, self.page_size)
        if rest and index == chain.published:
            tail = _Content(None, _parent(chain, index, chain.pages), chain.page_bytes(index, written))
            if self._branches.closest(tail.parent, tail.tokens)[0] < rest:
                self._record(chain.pages[index], tail)
        for missing in self.lower.touch(chain):
            self._pass_down(chain, missing)
        self.allocator.idle.prove(chain.pages[: min(chain.proven, chain.published)])
        while chain.pages:
            page = chain.pages.pop()
            self.allocator.release(page, keep=page in self._contents)
        chain.published = 0

    def _pass_down(self, chain: Chain, index: int) -> None:
        page = chain.pages[index]
        content = self._contents[page]
        self.lower.save(chain, index, lambda: self._contents.get(page) is content)

    def _record(self, page: int, content: _Content) -> None:
        self._contents[page] = content
        self._branches.add(content.parent, content.tokens, page)

    def _forget(self, page: int) -> None:
        key, parent, tokens = self._contents.pop(page)
        self._branches.remove(parent, tokens, page)
        if key is not None:
            del self._by_key[key]
            self._evicted[key] = None
            self._evicted.move_to_end(key)
            if len(self._evicted) > _REMEMBERED_POOLS * self.allocator.pages:
                self._evicted.popitem(last=False)
