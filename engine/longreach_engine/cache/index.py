"""The prefix index: a tree of nodes, found by chained hashes. It owns no memory.

A hash only finds a candidate. A match also needs the same tokens and the very same parent node, so a
collision is a miss.
"""

import secrets
from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from itertools import takewhile
from operator import attrgetter

import xxhash

from longreach_engine.cache.entries import Node
from longreach_engine.cache.page_table import PageTable

_TOKEN_BITS = 32
_BY_TOKENS = attrgetter("tokens")


def _common_prefix_tokens(first: bytes, second: bytes) -> int:
    size = min(len(first), len(second))
    difference = int.from_bytes(first[:size]) ^ int.from_bytes(second[:size])
    return (8 * size - difference.bit_length()) // _TOKEN_BITS


class PrefixIndex:
    def __init__(self, groups: int, max_evicted: int, digest: Callable[[bytes], bytes] | None = None) -> None:
        """The hashes of the last `max_evicted` removed nodes are remembered, to explain misses."""
        self.nodes: dict[bytes, Node] = {}  # of full spans, by hash
        self._groups, self._max_evicted = groups, max_evicted
        self._digest = digest or partial(xxhash.xxh3_128_digest, seed=secrets.randbits(64))
        # Sorted by tokens, so that the best partial match is next to the insertion point.
        self._children: dict[Node | bytes, list[Node]] = {}
        self._evicted: OrderedDict[bytes, None] = OrderedDict()

    def hashes(self, table: PageTable) -> list[bytes]:
        """Of all full spans. Each is computed once."""
        for span in range(len(table.hashes), len(table.tokens) // table.span_size):
            parent = b"page:" + table.hashes[-1] if span else b"scope:" + table.scope
            table.hashes.append(self._digest(parent + table.span_tokens(span)))
        return table.hashes

    def match(self, table: PageTable, at_most: int) -> list[Node]:
        """The nodes of the longest known prefix."""
        matched: list[Node] = []
        parent: Node | bytes = table.scope
        for span, span_hash in enumerate(self.hashes(table)[:at_most]):
            node = self.nodes.get(span_hash)
            if node is None or node.parent != parent or node.tokens != table.span_tokens(span):
                break
            matched.append(parent := node)
        return matched

    def count_known(self, table: PageTable, at_most: int) -> int:
        """The length of `match`, by bisection on hashes alone."""
        return bisect_left(self.hashes(table), True, hi=at_most, key=lambda each: each not in self.nodes)

    def count_evicted(self, table: PageTable, first: int) -> int:
        """How many spans from `first` on would have matched in a larger cache."""
        hashes = self.hashes(table)[first : table.reusable]
        return sum(1 for _ in takewhile(self._evicted.__contains__, hashes))

    def best_child(self, parent: Node | bytes, tokens: bytes) -> tuple[int, Node | None]:
        """How many leading tokens the most similar child shares, and that child."""
        children = self._children.get(parent, [])
        index = bisect_left(children, tokens, key=_BY_TOKENS)
        neighbours = children[max(index - 1, 0) : index + 1]
        shared = ((_common_prefix_tokens(tokens, child.tokens), child) for child in neighbours)
        return max(shared, key=lambda pair: pair[0], default=(0, None))

    def add(self, parent: Node | bytes, tokens: bytes, span_hash: bytes | None) -> Node | None:
        """The node of this span, which may exist already. None if another span has its hash."""
        if span_hash and (node := self.nodes.get(span_hash)):
            return node if node.parent == parent and node.tokens == tokens else None
        node = Node(span_hash, parent, tokens, [None] * self._groups)
        if span_hash:
            self.nodes[span_hash] = node
        if isinstance(parent, Node):
            parent.users += 1
        insort(self._children.setdefault(parent, []), node, key=_BY_TOKENS)
        return node

    def prune(self, node: Node | bytes) -> None:
        """Remove the node if nothing needs it, and likewise its ancestors."""
        while isinstance(node, Node) and not node.users and not any(node.entries):
            siblings = self._children[node.parent]
            del siblings[siblings.index(node, bisect_left(siblings, node.tokens, key=_BY_TOKENS))]
            if not siblings:
                del self._children[node.parent]
            if node.hash:
                del self.nodes[node.hash]
                self._evicted[node.hash] = None
                self._evicted.move_to_end(node.hash)
                if len(self._evicted) > self._max_evicted:
                    self._evicted.popitem(last=False)
            node = node.parent
            if isinstance(node, Node):
                node.users -= 1
