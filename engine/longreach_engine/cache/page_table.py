"""A sequence's page table (vLLM's block table), with the tokens and hashes that identify its pages."""

from array import array
from dataclasses import dataclass, field
from functools import partial

from longreach_engine.config import PAGE_SIZE, pages_for


@dataclass
class PageTable:
    """The scheduler appends to `tokens`. The cache maintains the rest."""

    scope: bytes  # the model, tier and namespace; sequences share pages only within one scope
    tokens: "array[int]"
    page_size: int = PAGE_SIZE
    pages: "array[int]" = field(default_factory=partial(array, "i"))
    hashes: list[bytes] = field(default_factory=list)  # of the full pages, for the index in memory
    entry_names: list[str] = field(default_factory=list)  # of the same pages, in the lower levels
    published: int = 0  # how many leading pages are in the index, where other sequences can hit them
    reused: int = 0  # how many leading pages an earlier request also had, which protects them from eviction

    @property
    def reusable(self) -> int:
        """How many full pages a hit may cover. The last token must be computed, for its logits."""
        return (len(self.tokens) - 1) // self.page_size

    def pages_needed(self, lookahead: int = 0) -> int:
        return pages_for(len(self.tokens) + lookahead, self.page_size)

    def page_tokens(self, index: int, end: int | None = None) -> bytes:
        """The tokens of a page, as bytes. Those from position `end` on are left out."""
        start, stop = index * self.page_size, (index + 1) * self.page_size
        return self.tokens[start : stop if end is None else min(stop, end)].tobytes()
