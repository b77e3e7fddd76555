"""The leader broadcasts each step's batch to the followers, and every rank runs its shard of the decoder."""

from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch

from longreach_engine.config import PAGE_SIZE, ModelShape
from longreach_engine.execution.runner import ModelRunner
from longreach_engine.kernels.batch import Batch
from longreach_engine.kernels.interface import ForwardContext, KVCache, ShardableKVCache
from longreach_engine.messages import Sampling
from longreach_engine.parallel.broadcast import broadcast_batch, receive_batch
from longreach_engine.parallel.context_parallel import ContextParallelForward, expand_page_table
from longreach_engine.parallel.pages import DistributedPages
from longreach_engine.plan import Chunk, Plan, SamplingMetadata, StepResult
from longreach_engine.system.process_groups import ParallelState

_GREEDY = SamplingMetadata(Sampling(temperature=0), seed=0)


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
        broadcast_batch(batch, self._parallel.batch_group)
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
        batch = receive_batch(parallel.batch_group)
        if graphs and (decoder := graphs.decoder_for(batch)):
            logits = decoder.forward(_bind(runner.kv_cache, batch, shape, parallel, graphs.static_inputs))
        else:
            logits = runner.decoder.forward(_bind(runner.kv_cache, batch, shape, parallel))
        parallel.batch_group.send({0: logits.new_zeros(1).cpu()})  # on a GPU, this copy waits for the step
