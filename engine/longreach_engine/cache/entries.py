"""The cache's two kinds of object: a node names a prefix, and an entry owns memory."""

from array import array
from dataclasses import dataclass, field


@dataclass(eq=False, slots=True)
class Node:
    """One span of a prefix. It lives while it has an entry, a child or a running sequence."""

    hash: bytes | None  # a span that is not full has none
    parent: "Node | bytes" = field(repr=False)  # for a first span, the scope
    tokens: bytes
    entries: "list[Entry | None]"  # by group
    users: int = 0  # its children, and the sequences whose last node it is


@dataclass(eq=False, slots=True)
class Entry:
    """What one group of layers keeps of one span (`layout.py`)."""

    pages: "array[int]"
    references: int = 1  # from sequences
    node: Node | None = None  # None while it is private to its sequence
    expendable: bool = False  # no prompt is expected to need it, so it is evicted first
