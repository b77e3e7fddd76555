"""The leader broadcasts each step's batch to the followers, and every rank runs its shard of the decoder."""

from dataclasses import dataclass, replace
from typing import Any, NoReturn

import numpy as np
import torch

from longreach_engine.config import PAGE_SIZE, ModelShape
from longreach_engine.execution.runner import ModelRunner
from longreach_engine.kernels.batch import AttentionMetadata, Batch
from longreach_engine.kernels.interface import ForwardContext, KVCache, ShardableKVCache
from longreach_engine.messages import Sampling
from longreach_engine.parallel.context_parallel import ContextParallelForward, expand_page_table
from longreach_engine.parallel.pages import DistributedPages
from longreach_engine.plan import Chunk, Plan, SamplingMetadata, StepResult
from longreach_engine.system.process_groups import ParallelState, ProcessGroup

_GREEDY = SamplingMetadata(Sampling(temperature=0), seed=0)
_HEADER_LENGTH = 4  # a batch's numbers of rows, chunks, page table entries and RoPE configs


def _broadcast_batch(batch: Batch, group: ProcessGroup) -> None:
    attention = batch.attention
    header = [len(batch.tokens), len(attention.query_lens), len(attention.page_tables), len(batch.cos)]
    body = np.concatenate(
        [
            batch.tokens,
            batch.slots,
            attention.context_lens,
            attention.query_lens,
            attention.table_offsets,
            batch.num_logits,
            attention.page_tables,
            batch.cos.ravel().view(np.int32),
            batch.sin.ravel().view(np.int32),
        ]
    )
    for message in (torch.tensor(header), torch.from_numpy(body)):
        group.send(dict.fromkeys(group.peers, message))


def _receive_batch(shape: ModelShape, group: ProcessGroup) -> Batch:
    header = torch.empty(_HEADER_LENGTH, dtype=torch.long)
    group.receive({0: header})
    rows, chunks, table_entries, rope_configs = header.tolist()
    sizes = [rows, rows, chunks, chunks, chunks, chunks, table_entries, rope_configs * rows * shape.head_size]
    body = torch.empty(sum(sizes), dtype=torch.int32)
    group.receive({0: body})
    tokens, slots, context_lens, query_lens, table_offsets, num_logits, page_tables, cos_sin = (
        part.numpy() for part in body.split(sizes)
    )
    cos, sin = cos_sin.view(np.float32).reshape(2, rope_configs, rows, -1)
    attention = AttentionMetadata(context_lens, query_lens, table_offsets, page_tables)
    return Batch(tokens, slots, cos, sin, attention, num_logits)


def _bind(
    kv_cache: Any,
    batch: Batch,
    shape: ModelShape,
    parallel: ParallelState,
    static_inputs: list[torch.Tensor] | None = None,
) -> ForwardContext[Any]:
    """`static_inputs` are the buffers that a CUDA graph reads, if the batch has one."""
    if parallel.cp_group.size > 1:
        assert isinstance(kv_cache, ShardableKVCache)
        return ContextParallelForward(kv_cache, shape, parallel.cp_group, batch)
    context: ForwardContext[Any] = (
        kv_cache.bind(batch) if static_inputs is None else kv_cache.bind(batch, static_inputs)
    )
    return context


class _LeaderKVCache:
    """Stands in for the KV cache in the leader's runner. Binding a batch also sends it to the followers."""

    def __init__(self, own: KVCache[Any], shape: ModelShape, parallel: ParallelState) -> None:
        self._own, self._shape, self._parallel = own, shape, parallel
        self.pages = DistributedPages(own.pages, parallel.page_group)
        self.prefault = own.prefault

    def bind(self, batch: Batch, static_inputs: list[torch.Tensor] | None = None) -> ForwardContext[Any]:
        _broadcast_batch(batch, self._parallel.batch_group)
        return _bind(self._own, batch, self._shape, self._parallel, static_inputs)


@dataclass(frozen=True)
class _LeaderRunner:
    runner: ModelRunner
    kv_cache: _LeaderKVCache
    parallel: ParallelState

    def run(self, plan: Plan) -> StepResult:
        if not plan:
            return self.runner.run(plan)
        if (shards := self.parallel.cp_group.size) > 1:
            # The leader has only its own rows, so it takes a logit from every chunk to find NaNs.
            plan = [replace(chunk, sampling=chunk.sampling or _GREEDY) for chunk in plan]
        result = self.runner.run([expand_page_table(chunk, shards) for chunk in plan])
        # The scheduler publishes pages after this returns, so every rank must have written its shard.
        group = self.parallel.batch_group
        group.receive({rank: torch.empty(1) for rank in group.peers})
        return result


def leader_runner(runner: Any, shape: ModelShape, parallel: ParallelState) -> ModelRunner:
    """Wrap rank 0's own runner, which is a dataclass, so that each step runs on every rank."""
    kv_cache = _LeaderKVCache(runner.kv_cache, shape, parallel)
    leader = _LeaderRunner(replace(runner, kv_cache=kv_cache), kv_cache, parallel)
    # A prefill and a decode compile the kernels for KV shards. No sequence holds page 0 yet.
    for tokens in (PAGE_SIZE * parallel.cp_group.size, 1):
        leader.run([Chunk.dummy(tokens)])
    return leader


@torch.inference_mode()
def follower_loop(runner: Any, shape: ModelShape, parallel: ParallelState) -> NoReturn:
    """The leader pads a batch before it sends it, so every rank replays the same graph, or none does."""
    graphs = getattr(runner, "graphs", None)  # only a GPU's runner has them
    while True:
        batch = _receive_batch(shape, parallel.batch_group)
        if graphs and (decoder := graphs.decoder_for(batch)):
            logits = decoder.forward(_bind(runner.kv_cache, batch, shape, parallel, graphs.static_inputs))
        else:
            logits = runner.decoder.forward(_bind(runner.kv_cache, batch, shape, parallel))
        parallel.batch_group.send({0: logits.new_zeros(1).cpu()})  # on a GPU, this copy waits for the step
