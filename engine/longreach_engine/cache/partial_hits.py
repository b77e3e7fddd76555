"""Finding partial hits: the cached page that shares the most leading tokens with part of a prompt."""

from bisect import bisect_left, insort

Parent = int | bytes  # the id of the page before, or for a first page, its `PageTable.scope`

_TOKEN_BITS = 32


def _common_prefix_tokens(first: bytes, second: bytes) -> int:
    size = min(len(first), len(second))
    difference = int.from_bytes(first[:size]) ^ int.from_bytes(second[:size])
    return (8 * size - difference.bit_length()) // _TOKEN_BITS


class PartialHitIndex:
    """Each page's children, sorted by their tokens, so that the best match is next to the insertion point."""

    def __init__(self) -> None:
        self._children: dict[Parent, list[tuple[bytes, int]]] = {}

    def add(self, parent: Parent, tokens: bytes, page: int) -> None:
        insort(self._children.setdefault(parent, []), (tokens, page))

    def remove(self, parent: Parent, tokens: bytes, page: int) -> None:
        children = self._children[parent]
        del children[bisect_left(children, (tokens, page))]
        if not children:
            del self._children[parent]

    def best_match(self, parent: Parent, tokens: bytes) -> tuple[int, int]:
        """How many leading tokens the best child of `parent` shares, and that child."""
        children = self._children.get(parent, [])
        index = bisect_left(children, (tokens,))
        neighbours = children[max(index - 1, 0) : index + 1]
        return max(((_common_prefix_tokens(tokens, own), page) for own, page in neighbours), default=(0, -1))
