"""Running a plan through the model."""

import time
from dataclasses import dataclass
from typing import Any, Generic, Protocol

import numpy as np
import torch

from longreach_engine.config import PAGE_SIZE
from longreach_engine.execution.sampling import sample
from longreach_engine.execution.scoring import take_scores
from longreach_engine.execution.shaping import shape_logits
from longreach_engine.kernels.batch import Batch, Spans
from longreach_engine.kernels.interface import KVMemory, Rows
from longreach_engine.model.decoder import Decoder
from longreach_engine.plan import Plan, Samples
from longreach_engine.positions.angles import Angles


def build_batch(plan: Plan, angles: Angles) -> Batch:
    sizes = [(chunk.start, len(chunk.tokens), len(chunk.pages), chunk.wanted) for chunk in plan]
    starts, counts, table_sizes, wanted = np.array(sizes, np.int32).T
    tables = np.frombuffer(bytearray().join(chunk.pages for chunk in plan), np.int32)
    tokens = np.frombuffer(bytearray().join(chunk.tokens for chunk in plan), np.int32)
    spans = Spans(starts, counts, table_sizes.cumsum(dtype=np.int32) - table_sizes, tables)
    positions = spans.positions()
    slots = tables[spans.offsets.repeat(counts) + positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE
    cos, sin = angles.cos_sin([chunk.tier for chunk in plan], counts, positions)
    return Batch(tokens, slots, cos, sin, spans, wanted)


class Runner(Protocol):
    @property
    def memory(self) -> Any:
        """A `KVMemory`, or what stands for those of all ranks."""

    def run(self, plan: Plan) -> Samples: ...


@dataclass(frozen=True)
class HostRunner(Generic[Rows]):
    decoder: Decoder[Rows]
    memory: KVMemory[Rows]
    angles: Angles

    @torch.inference_mode()
    def run(self, plan: Plan) -> Samples:
        if not plan:
            return Samples({}, 0.0)
        started = time.perf_counter()
        scores, logits = take_scores(
            plan, self.decoder.forward(self.memory.bind(build_batch(plan, self.angles)))
        )
        draws = {chunk.key: chunk.draw for chunk in plan if chunk.draw}
        rows = zip(
            draws.items(), shape_logits(logits, list(draws.values())).numpy(), logits.numpy(), strict=True
        )
        samples = {key: sample(shaped, raw, draw) for (key, draw), shaped, raw in rows}
        return Samples(samples, time.perf_counter() - started, scores)
