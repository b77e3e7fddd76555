"""CUDA graphs for decoding: one launch a step, in place of hundreds."""

from bisect import bisect_left
from collections.abc import Callable

import torch
from torch import Tensor

from longreach_engine.execution.runner import build_batch
from longreach_engine.kernels.gpu.kv_cache import ForwardContext, TritonKVCache
from longreach_engine.model.decoder import Decoder
from longreach_engine.plan import Chunk, Plan
from longreach_engine.positions.rotary_embedding import RotaryEmbedding

_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192)
_ROW_BYTES = 4096  # ample for a decode's inputs other than its page table
_TASK_BYTES = 1 << 17  # and for the tasks that splitting adds


class DecodeGraphs:
    """A graph for each of a few batch sizes. A batch is padded with rows that write to a spare page."""

    def __init__(
        self, decoder: Decoder[Tensor], memory: TritonKVCache, rotary_embedding: RotaryEmbedding,
        most_rows: int, most_pages: int, spare_page: int,
    ) -> None:  # fmt: skip
        self._decoder, self._memory, self._rotary_embedding = decoder, memory, rotary_embedding
        self._filler = Chunk.dummy(1, spare_page)
        size = most_rows * (_ROW_BYTES + 4 * most_pages) + _TASK_BYTES
        self._inputs = torch.empty(size, dtype=torch.uint8, device=memory.device)
        self._logits = torch.empty(most_rows, memory.shape.vocab_size, device=memory.device)
        self._sizes = [*(size for size in _SIZES if size < most_rows), most_rows]
        self._pool = torch.cuda.graph_pool_handle() if memory.device.type == "cuda" else None
        # The largest goes first, so that the others fit in the memory that it leaves in the pool.
        self._replays = {size: self._capture(size) for size in reversed(self._sizes)}

    def forward(self, plan: Plan, tokens: Tensor | None) -> Tensor:
        """The logits, valid until the next call. `tokens`, on the device, replace those of the plan."""
        size = self._sizes[bisect_left(self._sizes, len(plan))]
        step = self._bind(plan, size)
        if tokens is not None:
            step.tokens[: len(plan)] = tokens
        self._replays[size]()
        return self._logits[: len(plan)]

    def _bind(self, plan: Plan, size: int) -> ForwardContext:
        padded = plan + [self._filler] * (size - len(plan))
        return self._memory.bind(build_batch(padded, self._rotary_embedding), self._inputs)

    def _capture(self, size: int) -> Callable[[], object]:
        step = self._bind([], size)

        def decode() -> None:
            self._logits[:size] = self._decoder.forward(step)

        if self._pool is None:
            return decode  # the interpreter reads the same fixed addresses, without a graph
        decode()  # compiling, and cuBLAS's set-up, cannot happen during a capture
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self._pool):
            decode()
        return graph.replay
