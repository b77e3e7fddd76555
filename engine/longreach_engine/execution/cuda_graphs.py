"""CUDA graph capture and replay for decode steps: one launch a step, in place of hundreds."""

from bisect import bisect_left
from collections.abc import Callable

import torch
from torch import Tensor

from longreach_engine.execution.runner import build_batch
from longreach_engine.kernels.gpu.kv_cache import TritonForwardContext, TritonKVCache
from longreach_engine.model.decoder import Decoder
from longreach_engine.plan import Chunk, Plan
from longreach_engine.positions.rotary_embedding import RotaryEmbedding

_CAPTURE_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192)
# Upper bounds for the static input buffer.
_BYTES_PER_DECODE = 4096  # a decode's inputs, apart from its page table
_BYTES_PER_PAGE_ID = 4
_SPLIT_K_BYTES = 1 << 17  # the tasks that split-K adds


class DecodeGraphs:
    """A graph for each of a few batch sizes. A batch is padded with decodes that write to `padding_page`."""

    def __init__(
        self,
        decoder: Decoder[Tensor],
        kv_cache: TritonKVCache,
        rotary_embedding: RotaryEmbedding,
        max_batch_size: int,
        max_sequence_pages: int,
        padding_page: int,
    ) -> None:
        self._decoder, self._kv_cache, self._rotary_embedding = decoder, kv_cache, rotary_embedding
        self._padding, device = Chunk.dummy(1, padding_page), kv_cache.device
        decode_bytes = _BYTES_PER_DECODE + _BYTES_PER_PAGE_ID * max_sequence_pages
        input_bytes = max_batch_size * decode_bytes + _SPLIT_K_BYTES
        self._static_inputs = torch.empty(input_bytes, dtype=torch.uint8, device=device)
        self._static_logits = torch.empty(max_batch_size, kv_cache.shape.vocab_size, device=device)
        self._sizes = [*(size for size in _CAPTURE_SIZES if size < max_batch_size), max_batch_size]
        self._pool = torch.cuda.graph_pool_handle() if device.type == "cuda" else None
        # The largest is captured first, so that the others fit in the memory that it leaves in the pool.
        self._replays = {size: self._capture(size) for size in reversed(self._sizes)}

    def forward(self, plan: Plan, device_tokens: Tensor | None) -> Tensor:
        """Replay a graph. The logits are valid until the next call. `device_tokens` replace the plan's."""
        size = self._sizes[bisect_left(self._sizes, len(plan))]
        context = self._write_inputs(plan, size)
        if device_tokens is not None:
            context.tokens[: len(plan)] = device_tokens
        self._replays[size]()
        return self._static_logits[: len(plan)]

    def _write_inputs(self, plan: Plan, size: int) -> TritonForwardContext:
        padded = plan + [self._padding] * (size - len(plan))
        return self._kv_cache.bind(build_batch(padded, self._rotary_embedding), self._static_inputs)

    def _capture(self, size: int) -> Callable[[], object]:
        context = self._write_inputs([], size)

        def decode() -> None:
            self._static_logits[:size] = self._decoder.forward(context)

        if self._pool is None:
            return decode  # Triton's interpreter has no graphs, but reads the same static buffer
        decode()  # a warm-up, since Triton cannot compile and cuBLAS cannot initialize during a capture
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self._pool):
            decode()
        return graph.replay
