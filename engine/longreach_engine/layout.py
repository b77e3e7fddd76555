"""How a model's layers share the pages of one pool. It holds no tensors.

A *group* is the layers of one kind, which keep the same tokens. Its *entry* is what it keeps of one *span*
of PAGE_SIZE tokens, in one or more pages: the KV of that span, or the recurrent state at the span's end.

With one kind of attention layer, an entry is one page and the layout is *uniform*. In any other model a
page is as large as the first group's entry, and the other groups pack what they keep into pages of that size.
"""

from bisect import bisect_right
from dataclasses import dataclass
from functools import cached_property
from itertools import batched

from longreach_engine.config import FULL_ATTENTION, PAGE_SIZE, ModelShape, RecurrentShape, pages_for

_ALIGNMENT = 256  # bytes, of a page that is not uniform


@dataclass(frozen=True)
class AttentionGroup:
    sliding_window: int
    layers_by_page: tuple[tuple[int, ...], ...]  # the layers in each page of an entry, end to end
    layer_bytes: int  # of one layer's KV for a span

    @property
    def pages(self) -> int:
        return len(self.layers_by_page)

    @property
    def slides(self) -> bool:
        return self.sliding_window != FULL_ATTENTION

    def first_span(self, position: int, span_size: int) -> int:
        """The first span that a query at this position attends to."""
        return max(position + 1 - self.sliding_window, 0) // span_size

    def min_spans(self, span_size: int) -> int:
        """How many spans a query can attend to, wherever it is."""
        return pages_for(self.sliding_window - 1, span_size) + 1


@dataclass(frozen=True)
class StateGroup:
    """A state is a list of float32 *records*, each the size of one head's matrix, dealt out over its pages.

    A layer has a record for each head, and then as many as hold the convolution's last inputs.
    """

    layers: tuple[int, ...]
    record_size: int  # elements
    records_per_layer: int
    records_per_page: int

    @property
    def pages(self) -> int:
        return -(-len(self.layers) * self.records_per_layer // self.records_per_page)


@dataclass(frozen=True)
class KVLayout:
    page_bytes: int
    attention: tuple[AttentionGroup, ...]  # the first has one page for an entry
    state: StateGroup | None = None
    is_uniform: bool = True

    @staticmethod
    def full_attention(page_bytes: int, layers: int = 1) -> "KVLayout":
        group = AttentionGroup(FULL_ATTENTION, (tuple(range(layers)),), page_bytes // layers)
        return KVLayout(page_bytes, (group,))

    @cached_property
    def keeps_all(self) -> bool:
        """Whether a sequence can resume after any span."""
        return not (self.state or any(group.slides for group in self.attention))

    @cached_property
    def pages_per_span(self) -> int:
        """Of the groups that keep every span."""
        return sum(group.pages for group in self.attention if not group.slides)

    def max_tokens(self, pages: int, limit: int, span_size: int = PAGE_SIZE) -> int:
        """The longest sequence, up to the limit, that runs in that many pages."""
        return bisect_right(range(1, limit + 1), pages, key=lambda tokens: self.min_pages(tokens, span_size))

    def min_pages(self, tokens: int, span_size: int = PAGE_SIZE) -> int:
        """The fewest that a sequence of this length runs in. A step reads one state and writes another."""
        spans = pages_for(tokens, span_size)
        pages = sum(min(spans, group.min_spans(span_size)) * group.pages for group in self.attention)
        return pages + (2 * self.state.pages if self.state else 0)


def kv_layout(shape: ModelShape, dtype_size: int, quantized: bool) -> KVLayout:
    """It is part of the disk cache's format."""
    if shape.keeps_all_kv:
        return KVLayout.full_attention(shape.page_bytes(dtype_size, quantized), shape.layers)
    by_kind: dict[tuple[int, int, int], list[int]] = {}
    for layer in range(shape.layers):
        if (kind := shape.kind(layer)).mixer == "attention" and kind.kv_layer is None:
            own = shape.of_layers([layer])
            by_kind.setdefault((kind.sliding_window, own.head_size, own.kv_heads), []).append(layer)
    kinds = [by_kind[kind] for kind in sorted(by_kind, reverse=True)]  # full attention first
    sizes = [shape.of_layers(layers[:1]).page_bytes(dtype_size, quantized) for layers in kinds]

    is_uniform = len(kinds[0]) == shape.layers
    page_bytes = max(
        sizes[0] * len(kinds[0]), *sizes, 4 * shape.recurrent.head_state if shape.recurrent else 0
    )
    if not is_uniform:
        page_bytes += -page_bytes % _ALIGNMENT
    groups = []
    for layers, size in zip(kinds, sizes, strict=True):
        per_page = page_bytes // size
        by_page = tuple(batched(layers, per_page))
        groups.append(AttentionGroup(shape.kind(layers[0]).sliding_window, by_page, size))
    state = _state_group(shape, shape.recurrent, page_bytes) if shape.recurrent else None
    return KVLayout(page_bytes, tuple(groups), state, is_uniform)


def _state_group(shape: ModelShape, recurrent: RecurrentShape, page_bytes: int) -> StateGroup:
    layers = tuple(layer for layer in range(shape.layers) if shape.kind(layer).mixer == "recurrent")
    size = recurrent.head_state
    conv_records = -(-(recurrent.conv_width - 1) * recurrent.conv_channels // size)
    return StateGroup(layers, size, recurrent.heads + conv_records, page_bytes // (4 * size))
