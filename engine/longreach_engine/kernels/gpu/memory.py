"""The device's KV memory, and a batch bound to it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from longreach_engine.config import EVERYTHING, ModelShape
from longreach_engine.kernels.batch import Batch, Spans
from longreach_engine.kernels.gpu.attention import Partials, attend, merge
from longreach_engine.kernels.gpu.library import MAX_RUNS, Library
from longreach_engine.kernels.gpu.pages import rotate_and_store
from longreach_engine.kernels.gpu.shared import plan_shared_tasks
from longreach_engine.kernels.gpu.tasks import Tiling, most_partials, plan_tasks
from longreach_engine.kernels.gpu.transfer import upload
from longreach_engine.kernels.interface import WHOLE, Attended, Stripe, StripeAttention
from longreach_engine.kernels.slots import Slots
from longreach_engine.kernels.views import layer_views
from longreach_engine.positions.grouped import Grouping


@dataclass(frozen=True)
class Step:
    tokens: Tensor
    store: Callable[[int, Tensor], Tensor]
    wanted: Callable[[Tensor], Tensor]
    attend: Callable[[int, Tensor], Tensor]
    attend_wanted: Callable[[int, Tensor], Tensor]


class DeviceMemory:
    """Holds all that attention needs for steps of up to `rows` rows, so that no step can ask for more."""

    def __init__(
        self,
        shape: ModelShape,
        pages: Slots,
        rows: int,
        tilings: tuple[Tiling, Tiling],
        grouping: Grouping | None,
    ) -> None:
        device = pages.kv.device
        self.shape, self.pages, self.device, self._tilings = shape, pages, device, tilings
        self.library: Library | None = None
        self._layers = [pages.layer(index) for index in range(shape.layers)]
        partials = most_partials(rows, shape.group, tilings) + MAX_RUNS * rows
        outs = torch.empty(partials, shape.heads, shape.head_size, device=device)
        self._partials = Partials(outs, torch.empty(partials, shape.heads, device=device))
        self._views = layer_views(shape, grouping, lambda table: torch.from_numpy(table).to(device))
        self.shares_reads = self.sees_plain_past

    @cached_property
    def sees_plain_past(self) -> bool:
        """Whether every layer attends to all earlier keys alike, as a library's attention does."""
        return all(view.reach == EVERYTHING and not view.block for view in self._views)

    def bind(self, batch: Batch, into: Tensor | None = None) -> Step:
        """With `into`, batches of equally many decodes put each input at the same address in it."""
        inputs: list[np.ndarray] = [batch.tokens, batch.slots, batch.wanted_rows, *batch.cos, *batch.sin]
        attention, (tokens, slots, wanted_rows, *angles) = self._attention(batch.spans, inputs, into)

        def store(layer: int, qkv: Tensor) -> Tensor:
            cos, sin = angles[self.shape.kind(layer).rotary :: len(batch.cos)]
            rotate_and_store(qkv, cos, sin, slots, self._layers[layer], self.shape)
            return qkv

        if len(batch.wanted_rows) == len(batch.tokens):
            return Step(tokens, store, lambda rows: rows, attention, attention)
        wanted_attention, _ = self._attention(batch.wanted_spans(), [], None)
        return Step(tokens, store, lambda rows: rows[wanted_rows], attention, wanted_attention)

    def stripe_attention(self, spans: Spans, stripe: Stripe) -> StripeAttention:
        shape, fill = self.shape, self._plan(spans, stripe, [], None)[0]

        def attention(layer: int, queries: Tensor, packed: list[Tensor] | None) -> Attended:
            out = torch.empty(len(queries), shape.heads, shape.head_size, device=self.device)
            lse = out.new_empty(len(queries), shape.heads, 1)
            qkv = functional.pad(queries, (0, 2 * shape.kv_heads * shape.head_size))
            fill(layer, qkv, packed or self._layers[layer], out, lse)
            return Attended(out, lse)

        return attention

    def pack(self, layer: int, pages: np.ndarray) -> list[Tensor]:
        return self.pages.pack(layer, pages)

    def prepare(self) -> bool:
        return False

    def _attention(
        self, spans: Spans, passengers: list[np.ndarray], into: Tensor | None
    ) -> tuple[Callable[[int, Tensor], Tensor], list[Tensor]]:
        fill, sent = self._plan(spans, WHOLE, passengers, into)

        def attention(layer: int, qkv: Tensor) -> Tensor:
            out = qkv.new_empty(len(qkv), self.shape.heads * self.shape.head_size)
            fill(layer, qkv, self._layers[layer], out, None)
            return out

        return attention, sent

    def _plan(
        self, spans: Spans, stripe: Stripe, passengers: list[np.ndarray], into: Tensor | None
    ) -> tuple[Callable[[int, Tensor, list[Tensor], Tensor, Tensor | None], None], list[Tensor]]:
        """Plan attention and send the plan, along with the `passengers`."""
        shape, library, partials = self.shape, self.library, self._partials
        spans, pasts, spare = library.carve(spans) if library else (spans, [], np.zeros_like(spans.counts))
        planner = plan_shared_tasks if self.shares_reads and stripe == WHOLE else plan_tasks
        plan = planner(spans, shape.group, self._tilings, spare)
        # The tables go last, as the one array whose size the number of decodes does not fix.
        *sent, narrow, wide, edges, tables = upload(
            [*passengers, *plan.tasks, plan.edges, spans.tables], self.device, into
        )

        def fill(layer: int, qkv: Tensor, kv: list[Tensor], out: Tensor, lse: Tensor | None) -> None:
            for tasks, tiling in zip((narrow, wide), self._tilings, strict=True):
                if len(tasks):
                    attend(qkv, kv, self._views[layer], tables, stripe, tasks, partials, shape, tiling)
            for past in pasts:
                assert library
                library.attend(past, qkv, kv[0], partials, plan.edges, shape)
            merge(partials, edges, out, lse, shape)

        return fill, sent
