"""Each step's batch goes from the leader to the other ranks, and all run the same decoder on it."""

from dataclasses import dataclass, replace
from typing import Any, NoReturn

import numpy as np
import torch

from longreach_engine.config import PAGE_SIZE, ModelShape
from longreach_engine.execution.runner import Runner
from longreach_engine.kernels.batch import Batch, Spans
from longreach_engine.kernels.interface import KVMemory, Step
from longreach_engine.model.decoder import Decoder
from longreach_engine.parallel.pages import SpreadPages
from longreach_engine.parallel.stripes import StripedMemory, spell_out
from longreach_engine.plan import Chunk, Plan, Samples
from longreach_engine.ranks import Group, World

_HEADER = 4  # numbers: a batch's rows, chunks, table entries and rotaries


def _send(batch: Batch, group: Group) -> None:
    spans = batch.spans
    header = torch.tensor([len(batch.tokens), len(spans.starts), len(spans.tables), len(batch.cos)])
    parts = (
        batch.tokens,
        batch.slots,
        spans.starts,
        spans.counts,
        spans.offsets,
        batch.wanted_counts,
        spans.tables,
    )
    body = np.concatenate([*parts, *(each.ravel().view(np.int32) for each in (batch.cos, batch.sin))])
    for message in (header, torch.from_numpy(body)):
        group.exchange(dict.fromkeys(group.others, message), {})()


def _receive(shape: ModelShape, group: Group) -> Batch:
    group.exchange({}, {0: (header := torch.empty(_HEADER, dtype=torch.long))})()
    rows, chunks, entries, rotaries = header.tolist()
    sizes = [rows, rows, *[chunks] * 4, entries, rotaries * rows * shape.head_size]
    group.exchange({}, {0: (body := torch.empty(sum(sizes), dtype=torch.int32))})()
    tokens, slots, starts, counts, offsets, wanted, tables, angles = (
        each.numpy() for each in body.split(sizes)
    )
    cos, sin = angles.view(np.float32).reshape(2, rotaries, rows, -1)
    return Batch(tokens, slots, cos, sin, Spans(starts, counts, offsets, tables), wanted)


def _bind(memory: KVMemory[Any], batch: Batch, shape: ModelShape, world: World) -> Step[Any]:
    return (StripedMemory(memory, shape, world.context) if world.context.size > 1 else memory).bind(batch)


class _LedMemory:
    """Binding a batch sets the other ranks to work on it."""

    def __init__(self, own: KVMemory[Any], shape: ModelShape, world: World) -> None:
        self._own, self._shape, self._world = own, shape, world
        self.pages, self.prepare = SpreadPages(own.pages, world.pages), own.prepare

    def bind(self, batch: Batch) -> Step[Any]:
        _send(batch, self._world.steps)
        return _bind(self._own, batch, self._shape, self._world)


@dataclass(frozen=True)
class _Leader:
    runner: Runner
    memory: _LedMemory
    world: World

    def run(self, plan: Plan) -> Samples:
        if not plan:
            return self.runner.run(plan)
        samples = self.runner.run([spell_out(chunk, self.world.context.size) for chunk in plan])
        # A page counts as written after this, so every rank must have finished.
        self.world.steps.exchange({}, {rank: torch.empty(1) for rank in self.world.steps.others})()
        return samples


def lead(runner: Any, shape: ModelShape, world: World) -> Runner:
    memory = _LedMemory(runner.memory, shape, world)
    leader = _Leader(replace(runner, memory=memory), memory, world)
    for count in (PAGE_SIZE * world.context.size, 1):  # to compile what stripes need; nobody holds page 0 yet
        leader.run([Chunk.blank(count)])
    return leader


@torch.inference_mode()
def follow(decoder: Decoder[Any], memory: KVMemory[Any], shape: ModelShape, world: World) -> NoReturn:
    while True:
        logits = decoder.forward(_bind(memory, _receive(shape, world.steps), shape, world))
        world.steps.exchange({0: logits.new_zeros(1).cpu()}, {})()  # the copy waits for a GPU
