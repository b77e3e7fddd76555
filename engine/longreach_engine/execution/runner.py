"""The model runner: it turns a plan into a batch, runs the forward pass, and samples."""

import math
import time
from dataclasses import dataclass
from typing import Any, Generic, Protocol

import numpy as np
import torch
from torch import Tensor

from longreach_engine.config import PAGE_SIZE
from longreach_engine.kernels.batch import AttentionMetadata, Batch
from longreach_engine.kernels.interface import Activations, ForwardContext, KVCache
from longreach_engine.model.decoder import Decoder
from longreach_engine.plan import ChunkKey, Plan, StepResult
from longreach_engine.positions.rotary_embedding import RotaryEmbedding
from longreach_engine.sampling.logits import process_logits
from longreach_engine.sampling.sampler import sample
from longreach_engine.sampling.scoring import score_prompts


def build_batch(plan: Plan, rotary_embedding: RotaryEmbedding) -> Batch:
    sizes = [(chunk.start, len(chunk.tokens), len(chunk.pages), chunk.num_logits) for chunk in plan]
    context_lens, query_lens, table_lens, num_logits = np.array(sizes, np.int32).T
    page_tables = np.frombuffer(bytearray().join(chunk.pages for chunk in plan), np.int32)
    tokens = np.frombuffer(bytearray().join(chunk.tokens for chunk in plan), np.int32)
    table_offsets = table_lens.cumsum(dtype=np.int32) - table_lens
    attention = AttentionMetadata(context_lens, query_lens, table_offsets, page_tables)
    positions = attention.positions()
    pages = page_tables[table_offsets.repeat(query_lens) + positions // PAGE_SIZE]
    slots = pages * PAGE_SIZE + positions % PAGE_SIZE
    cos, sin = rotary_embedding.cos_sin([chunk.tier for chunk in plan], query_lens, positions)
    return Batch(tokens, slots, cos, sin, attention, num_logits, tuple(each.group_pages for each in plan))


def run_decoder(
    decoder: Decoder[Activations], context: ForwardContext[Activations], plan: Plan
) -> tuple[Tensor, Tensor]:
    """The logits, and a checksum for each chunk that samples nothing: no logits would show its NaNs."""
    hidden = decoder.begin(context)
    rows, sums, stop = torch.as_tensor(hidden), [], 0
    for chunk in plan:
        start, stop = stop, stop + len(chunk.tokens)
        if not chunk.sampling:
            sums.append(rows[start:stop].sum(dtype=torch.float32))
    checksums = torch.stack(sums) if sums else rows.new_empty(0)
    return decoder.finish(hidden, context), checksums


def non_finite_chunks(plan: Plan, checksums: list[float]) -> dict[ChunkKey, None]:
    checked = zip((chunk for chunk in plan if not chunk.sampling), checksums, strict=True)
    return {chunk.key: None for chunk, checksum in checked if not math.isfinite(checksum)}


class ModelRunner(Protocol):
    @property
    def kv_cache(self) -> Any:
        """A `KVCache`, or on the leader of several ranks, a proxy for all of theirs."""

    def run(self, plan: Plan) -> StepResult: ...


@dataclass(frozen=True)
class CPURunner(Generic[Activations]):
    decoder: Decoder[Activations]
    kv_cache: KVCache[Activations]
    rotary_embedding: RotaryEmbedding

    @torch.inference_mode()
    def run(self, plan: Plan) -> StepResult:
        if not plan:
            return StepResult({}, 0.0)
        started = time.perf_counter()
        context = self.kv_cache.bind(build_batch(plan, self.rotary_embedding))
        logits, checksums = run_decoder(self.decoder, context, plan)
        prompt_logprobs, logits = score_prompts(plan, logits)
        sampling = {chunk.key: chunk.sampling for chunk in plan if chunk.sampling}
        processed = process_logits(logits, list(sampling.values()))
        rows = zip(sampling.items(), processed.numpy(), logits.numpy(), strict=True)
        sampled = {key: sample(row, raw_row, metadata) for (key, metadata), row, raw_row in rows}
        sampled |= non_finite_chunks(plan, checksums.tolist())
        return StepResult(sampled, time.perf_counter() - started, prompt_logprobs)
