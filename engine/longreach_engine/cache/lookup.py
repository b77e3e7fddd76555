"""Finding a hit: the longest prefix at which every group of layers can resume."""

from collections.abc import Callable
from dataclasses import dataclass

from longreach_engine.cache.entries import Entry, Node
from longreach_engine.cache.page_table import PageTable

type HasEntry = Callable[[int, int], object]  # (span, group) -> whether that entry is to be had


@dataclass(frozen=True)
class Hit:
    spans: int  # where the sequence resumes
    matched: int  # how far it could, but for its sliding and recurrent layers
    nodes: list[Node]  # those of its spans that the index has

    def entry(self, span: int, group: int) -> Entry | None:
        """None if it must come from a lower level."""
        return self.nodes[span].entries[group] if span < len(self.nodes) else None


def count_matched(table: PageTable, at_most: int, has: HasEntry) -> int:
    """How many leading spans the full-attention groups have."""
    for index, group in enumerate(table.groups):
        if group.keeps_all:
            at_most = next((span for span in range(at_most) if not has(span, index)), at_most)
    return at_most


def last_resume_point(table: PageTable, matched: int, has: HasEntry) -> int:
    """The most spans, up to `matched`, after which the sliding and recurrent groups can resume."""
    others = [(index, group) for index, group in enumerate(table.groups) if not group.keeps_all]
    spans = matched
    while True:
        needed = ((span, index) for index, group in others for span in reversed(group.needed(spans)))
        missing = next((span for span, index in needed if not has(span, index)), None)
        if missing is None:
            return spans
        spans = missing
