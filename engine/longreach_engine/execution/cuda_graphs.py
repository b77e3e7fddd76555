"""CUDA graph capture and replay for small steps: a dozen launches a step, in place of hundreds.

The kernels read a batch's layout from device memory, so one graph serves any mix of decodes and prefill
chunks with its number of tokens. A graph holds `Decoder.begin`, with its all-reduces. The last block and the
LM head have a row for each of the logits wanted, so they are launched eagerly, while the graph runs.
If many blocks at the end share KV, decodes get further graphs that hold those too.
"""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from longreach_engine.execution.runner import build_batch
from longreach_engine.kernels.batch import Batch
from longreach_engine.kernels.gpu.backend import GPUKVCache
from longreach_engine.kernels.interface import ForwardContext
from longreach_engine.model.decoder import Decoder
from longreach_engine.plan import Chunk, Plan
from longreach_engine.positions.rotary_embedding import RotaryEmbedding

_CAPTURE_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 224)
_MAX_MIXED_TOKENS = 256  # a larger step's arithmetic outlasts its launches
_MAX_EAGER_BLOCKS = 2  # of a decode; the host would take longer to launch more than the graph takes to run


@dataclass(frozen=True)
class _CapturedDecoder(Decoder[Tensor]):
    replay: Callable[[], Tensor]

    def begin(self, context: ForwardContext[Tensor]) -> Tensor:
        """The graph reads the batch from the static buffer. Its result is valid until the next replay."""
        return self.replay()


class StepGraphs:
    """A graph for each of a few numbers of tokens. Tensor-parallel ranks must capture theirs together.

    To replay one, `pad` the plan, bind its batch to `static_inputs`, and run it through `decoder_for`'s.
    """

    def __init__(
        self,
        decoder: Decoder[Tensor],
        kv_cache: GPUKVCache,
        rotary_embedding: RotaryEmbedding,
        max_running: int,
        max_mixed_tokens: int,
        max_sequence_pages: int,
        padding_page: int,
    ) -> None:
        """`max_mixed_tokens` is the scheduler's limit for a step with a prefill, or 0 to keep those eager."""
        self._padding, device = Chunk.dummy(1, padding_page), kv_cache.device
        self._takes_prefills = max_mixed_tokens > 0
        largest = max(max_running, min(max_mixed_tokens, _MAX_MIXED_TOKENS))
        self._sizes = [*(size for size in _CAPTURE_SIZES if size < largest), largest]
        self.static_inputs = kv_cache.allocate_static_inputs(largest, max_sequence_pages)
        self._pool = torch.cuda.graph_pool_handle() if device.type == "cuda" else None
        self._decoders, self._whole_decoders = {}, {}
        # The largest is captured first, so that the others fit in the memory that it leaves in the pool.
        for size in reversed(self._sizes):
            context = kv_cache.bind(build_batch([self._padding] * size, rotary_embedding), self.static_inputs)
            self._decoders[size] = _CapturedDecoder(**vars(decoder), replay=self._capture(decoder, context))
            if len(decoder.blocks) - decoder.last_writer > _MAX_EAGER_BLOCKS:
                whole = replace(decoder, last_writer=len(decoder.blocks))
                self._whole_decoders[size] = _CapturedDecoder(
                    **vars(whole), replay=self._capture(whole, context)
                )

    def pad(self, plan: Plan) -> Plan:
        """Fill the plan up to a graph's size, if one holds it, with decodes that write to `padding_page`."""
        tokens = sum(len(chunk.tokens) for chunk in plan)
        if not self._holds(tokens, len(plan)):
            return plan
        size = self._sizes[bisect_left(self._sizes, tokens)]
        # If every row needs logits, the last block reuses the others' attention plan. Padding keeps that so.
        every_row = sum(chunk.num_logits for chunk in plan) == tokens
        padding = self._padding if every_row else replace(self._padding, sampling=None)
        return plan + [padding] * (size - tokens)

    def decoder_for(self, batch: Batch) -> Decoder[Tensor] | None:
        """The decoder that replays this batch's graph, if it has one."""
        tokens = len(batch.tokens)
        if not self._holds(tokens, len(batch.attention.query_lens)):
            return None
        every_row = len(batch.logits_indices) == tokens
        return (self._whole_decoders if every_row and self._whole_decoders else self._decoders).get(tokens)

    def _holds(self, tokens: int, chunks: int) -> bool:
        """Padding does not change this."""
        return tokens <= self._sizes[-1] and (self._takes_prefills or tokens == chunks)

    def _capture(self, decoder: Decoder[Tensor], context: ForwardContext[Tensor]) -> Callable[[], Tensor]:
        if self._pool is None:
            return partial(decoder.begin, context)  # Triton's interpreter has no graphs, but the same buffer
        decoder.forward(context)  # a warm-up: Triton cannot compile, nor cuBLAS initialize, during a capture
        graph = torch.cuda.CUDAGraph()
        # Under the default mode, a CUDA call on another thread, such as NCCL's watchdog, fails the capture.
        with torch.cuda.graph(graph, pool=self._pool, capture_error_mode="thread_local"):
            hidden = decoder.begin(context)

        def replay() -> Tensor:
            graph.replay()
            return hidden

        return replay
