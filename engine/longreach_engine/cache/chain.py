"""A sequence as the cache sees it."""

from array import array
from dataclasses import dataclass, field
from functools import partial

from longreach_engine.config import PAGE_SIZE, pages_for


@dataclass
class Chain:
    """Its tokens and pages. Only the cache changes anything but the tokens."""

    scope: bytes  # everything besides tokens that the KV depends on, or that must keep it apart
    tokens: "array[int]"
    page_size: int = PAGE_SIZE
    pages: "array[int]" = field(default_factory=partial(array, "i"))
    keys: list[bytes] = field(default_factory=list)  # of the full pages, in memory
    names: list[str] = field(default_factory=list)  # and in the lower levels
    published: int = 0  # how many leading pages others can find
    proven: int = 0  # how many were asked for before

    @property
    def reusable(self) -> int:
        """How many whole pages a hit may cover: the last token must be computed, for its logits."""
        return (len(self.tokens) - 1) // self.page_size

    def pages_needed(self, ahead: int = 0) -> int:
        return pages_for(len(self.tokens) + ahead, self.page_size)

    def page_bytes(self, index: int, written: int | None = None) -> bytes:
        """The tokens of a page, as far as they lie among the first `written`."""
        stop = (index + 1) * self.page_size
        return self.tokens[index * self.page_size : stop if written is None else min(stop, written)].tobytes()
