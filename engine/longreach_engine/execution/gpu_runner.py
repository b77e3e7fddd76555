"""The GPU's model runner, with async scheduling: it runs one decode step ahead of the scheduler.

Between steps the host schedules and sends tokens. To keep the GPU busy meanwhile, the runner follows a step
of decodes with the next one at once, on sampled tokens that are still on the device. The next plan usually
asks for just those decodes. If it leaves one out, that result is dropped. The KV that it wrote is harmless:
it lies past the end of its sequence, and the stream orders any later write to that slot after it.
"""

import time
from array import array
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from longreach_engine.config import PAGE_SIZE
from longreach_engine.execution.cuda_graphs import DecodeGraphs
from longreach_engine.execution.runner import build_batch, non_finite_chunks, run_decoder
from longreach_engine.kernels.gpu.kv_cache import TritonKVCache
from longreach_engine.kernels.gpu.sampling import PendingSamples, sample
from longreach_engine.kernels.gpu.transfer import download, upload
from longreach_engine.messages import Logprobs
from longreach_engine.model.decoder import Decoder
from longreach_engine.plan import Chunk, ChunkKey, Plan, SampledToken, StepResult
from longreach_engine.positions.rotary_embedding import RotaryEmbedding
from longreach_engine.sampling.logits import process_logits
from longreach_engine.sampling.scoring import score_prompts


@dataclass(frozen=True)
class _InFlightBatch:
    """A forward pass and its sampling, queued on the device."""

    plan: Plan
    samples: PendingSamples | None
    wait_for_checksums: Callable[[], list[list[float]]] | None
    prompt_logprobs: dict[int, list[Logprobs]]

    @property
    def sampled_chunks(self) -> list[Chunk]:
        return [chunk for chunk in self.plan if chunk.sampling]

    def wait(self) -> dict[ChunkKey, SampledToken | None]:
        tokens = self.samples.wait() if self.samples else []
        checksums = self.wait_for_checksums()[0] if self.wait_for_checksums else []
        sampled = dict(zip((chunk.key for chunk in self.sampled_chunks), tokens, strict=True))
        return sampled | non_finite_chunks(self.plan, checksums)


@dataclass
class GPURunner:
    decoder: Decoder[Tensor]
    kv_cache: TritonKVCache
    rotary_embedding: RotaryEmbedding
    graphs: DecodeGraphs | None
    _ahead: _InFlightBatch | None = None  # the decodes that were launched before the scheduler planned them

    @torch.inference_mode()
    def run(self, plan: Plan) -> StepResult:
        started = time.perf_counter()
        ahead, self._ahead = self._ahead, None
        launched = {_identity(chunk) for chunk in ahead.sampled_chunks} if ahead else set()
        remaining = [chunk for chunk in plan if _identity(chunk) not in launched]
        in_flight = [ahead] if ahead and len(remaining) < len(plan) else []
        if remaining:
            in_flight.append(self._launch(remaining))
        if plan and _is_decode_only(plan):
            self._ahead = self._launch_next_decodes(plan, in_flight)

        results = {key: token for batch in in_flight for key, token in batch.wait().items()}
        sampled = {chunk.key: results[chunk.key] for chunk in plan if chunk.key in results}
        prompt_logprobs = in_flight[-1].prompt_logprobs if remaining else {}
        return StepResult(sampled, time.perf_counter() - started, prompt_logprobs)

    def _launch(self, plan: Plan, device_tokens: Tensor | None = None) -> _InFlightBatch:
        samples = wait_for_checksums = None
        if self.graphs and _is_decode_only(plan):
            logits = self.graphs.forward(plan, device_tokens)
        else:
            context = self.kv_cache.bind(build_batch(plan, self.rotary_embedding))
            logits, checksums = run_decoder(self.decoder, context, plan)
            wait_for_checksums = download([checksums]) if len(checksums) else None
        prompt_logprobs, logits = score_prompts(plan, logits)
        if metadata := [chunk.sampling for chunk in plan if chunk.sampling]:
            samples = sample(process_logits(logits, metadata), logits, metadata)
        return _InFlightBatch(plan, samples, wait_for_checksums, prompt_logprobs)

    def _launch_next_decodes(self, plan: Plan, in_flight: list[_InFlightBatch]) -> _InFlightBatch | None:
        decodes = [_next_decode(chunk) for chunk in plan if chunk.next_sampling]
        if not (decodes and self.graphs):
            return None
        request_ids = (chunk.request_id for batch in in_flight for chunk in batch.sampled_chunks)
        row_of_request = {request_id: row for row, request_id in enumerate(request_ids)}
        (rows,) = upload(
            [np.array([row_of_request[chunk.request_id] for chunk in decodes])], self.kv_cache.device
        )
        sampled_tokens = torch.cat([batch.samples.tokens for batch in in_flight if batch.samples])
        return self._launch(decodes, sampled_tokens[rows])


def _is_decode_only(plan: Plan) -> bool:
    return all(len(chunk.tokens) == 1 and chunk.sampling for chunk in plan)


def _next_decode(chunk: Chunk) -> Chunk:
    """Its token is a placeholder, since the host has not seen the real one."""
    return replace(
        chunk, tokens=array("i", [0]), start=chunk.start + 1, sampling=chunk.next_sampling, next_sampling=None
    )


def _identity(chunk: Chunk) -> tuple[int, ...]:
    """A decode that ran ahead stands for a planned one only if these match, so that its KV is still valid.

    `admitted_step` is here because a page that was freed and allocated again may have been overwritten.
    """
    page = chunk.pages[chunk.start // PAGE_SIZE]
    return chunk.request_id, chunk.admitted_step, chunk.start, len(chunk.tokens), page
