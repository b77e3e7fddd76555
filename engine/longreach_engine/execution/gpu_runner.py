"""Running plans on a GPU, one decode step ahead of the scheduler.

The host needs time between steps, to schedule and to send tokens. So that the device need not
wait, the step after a pure decode is queued at once, fed with tokens that are still on the device.
The next plan usually asks for just that. Where it does not, a row's result is dropped; the KV that
it wrote lies past the end of its sequence, and the device runs any later write there later.
"""

import time
from array import array
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from longreach_engine.config import PAGE_SIZE
from longreach_engine.execution.cuda_graphs import DecodeGraphs
from longreach_engine.execution.runner import build_batch
from longreach_engine.kernels.gpu.kv_cache import TritonKVCache
from longreach_engine.kernels.gpu.sampling import Drawn, sample
from longreach_engine.kernels.gpu.transfer import download, upload
from longreach_engine.messages import Logprobs
from longreach_engine.model.decoder import Decoder
from longreach_engine.plan import Chunk, Plan, SampledToken, StepResult
from longreach_engine.positions.rotary_embedding import RotaryEmbedding
from longreach_engine.sampling.logits import process_logits
from longreach_engine.sampling.scoring import score_prompts


@dataclass(frozen=True)
class _Queued:
    chunks: Plan  # those with a draw
    drawn: Drawn
    scores: dict[int, list[Logprobs]]

    def wait(self) -> dict[tuple[int, int], SampledToken | None]:
        return dict(zip((chunk.key for chunk in self.chunks), self.drawn.wait(), strict=True))


def _place(chunk: Chunk) -> tuple[int, ...]:
    """Equal for a decode that ran ahead and the planned one only if its KV is in the right slot.

    A page that was released and taken again may have been overwritten since.
    """
    return (
        chunk.request_id,
        chunk.admitted_step,
        chunk.start,
        len(chunk.tokens),
        chunk.pages[chunk.start // PAGE_SIZE],
    )


def _all_decodes(plan: Plan) -> bool:
    return all(len(chunk.tokens) == 1 and chunk.sampling for chunk in plan)


@dataclass
class GPURunner:
    decoder: Decoder[Tensor]
    kv_cache: TritonKVCache
    rotary_embedding: RotaryEmbedding
    graphs: DecodeGraphs | None
    _ahead: _Queued | None = None

    @torch.inference_mode()
    def run(self, plan: Plan) -> StepResult:
        started = time.perf_counter()
        ahead, self._ahead = self._ahead, None
        places = set(map(_place, ahead.chunks if ahead else []))
        rest = [chunk for chunk in plan if _place(chunk) not in places]
        queued = [ahead] if ahead and len(rest) < len(plan) else []
        if rest:
            queued.append(self._queue(rest, None))
        if plan and _all_decodes(plan):
            self._ahead = self._run_ahead(plan, queued)
        results = {key: sample for each in queued for key, sample in each.wait().items()}
        samples = {chunk.key: results[chunk.key] for chunk in plan if chunk.sampling}
        return StepResult(samples, time.perf_counter() - started, queued[-1].scores if rest else {})

    def _queue(self, plan: Plan, tokens: Tensor | None) -> _Queued:
        if self.graphs and _all_decodes(plan):
            logits = self.graphs.forward(plan, tokens)
        else:
            logits = self.decoder.forward(self.kv_cache.bind(build_batch(plan, self.rotary_embedding)))
        scores, logits = score_prompts(plan, logits)
        if draws := [chunk.sampling for chunk in plan if chunk.sampling]:
            drawn = sample(process_logits(logits, draws), logits, draws)
            return _Queued([chunk for chunk in plan if chunk.sampling], drawn, scores)
        nothing = logits.flatten().int()
        finished = download([nothing])  # the step must still end before its time is taken
        return _Queued([], Drawn(nothing, lambda: finished()[0]), scores)

    def _run_ahead(self, plan: Plan, queued: list[_Queued]) -> _Queued | None:
        following = [
            replace(
                chunk,
                tokens=array("i", [0]),
                start=chunk.start + 1,
                sampling=chunk.next_sampling,
                next_sampling=None,
            )
            for chunk in plan
            if chunk.next_sampling
        ]
        if not (following and self.graphs):
            return None
        drawn = (chunk.request_id for each in queued for chunk in each.chunks)
        rows = {request: row for row, request in enumerate(drawn)}
        (order,) = upload([np.array([rows[chunk.request_id] for chunk in following])], self.kv_cache.device)
        return self._queue(following, torch.cat([each.drawn.tokens for each in queued])[order])
