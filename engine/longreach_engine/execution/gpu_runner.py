"""The GPU's model runner, with async scheduling: it runs one decode step ahead of the scheduler.

Between steps the host schedules and sends tokens. To keep the GPU busy meanwhile, the runner follows a step
of decodes with the next one at once, on sampled tokens that are still on the device. The next plan usually
asks for just those decodes. If it leaves one out, that result is dropped. The KV that it wrote is harmless:
it lies past the end of its sequence, and the stream orders any later write to that slot after it. A recurrent
state goes to pages that the scheduler has set aside for it.

Only the forward pass runs ahead. Its logits are sampled when the plan comes, since the edits of a penalty or
a grammar depend on the token before.
"""

import time
from array import array
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from longreach_engine.config import PAGE_SIZE
from longreach_engine.execution.cuda_graphs import StepGraphs
from longreach_engine.execution.runner import build_batch, non_finite_chunks, run_decoder
from longreach_engine.kernels.gpu.backend import GPUKVCache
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


@dataclass(frozen=True)
class _DecodesAhead:
    """Decodes whose forward pass was queued before the scheduler planned them."""

    rows: dict[tuple[int, ...], int]  # of `logits`, by `_identity`
    logits: Tensor | Exception


@dataclass
class GPURunner:
    decoder: Decoder[Tensor]
    kv_cache: GPUKVCache
    rotary_embedding: RotaryEmbedding
    graphs: StepGraphs | None
    _ahead: _DecodesAhead | None = None

    @torch.inference_mode()
    def run(self, plan: Plan) -> StepResult:
        started = time.perf_counter()
        ahead, self._ahead = self._ahead, None
        rows_ahead, in_flight = ahead.rows if ahead else {}, []
        launched = [chunk for chunk in plan if _identity(chunk) in rows_ahead]
        if ahead and launched:
            if isinstance(ahead.logits, Exception):
                raise ahead.logits
            rows = [rows_ahead[_identity(chunk)] for chunk in launched]
            in_flight.append(_sample(launched, _select_rows(ahead.logits, rows)))
        if remaining := [chunk for chunk in plan if _identity(chunk) not in rows_ahead]:
            in_flight.append(_sample(remaining, *self._forward(remaining)))
        if _is_decode_only(plan):
            self._ahead = self._launch_next_decodes(plan, in_flight)

        results = {key: token for batch in in_flight for key, token in batch.wait().items()}
        sampled = {chunk.key: results[chunk.key] for chunk in plan if chunk.key in results}
        prompt_logprobs = in_flight[-1].prompt_logprobs if remaining else {}
        return StepResult(sampled, time.perf_counter() - started, prompt_logprobs)

    def _forward(self, plan: Plan, device_tokens: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """As `run_decoder`, through a graph if one holds the plan. `device_tokens` replace the plan's."""
        batch = build_batch(self.graphs.pad(plan) if self.graphs else plan, self.rotary_embedding)
        if self.graphs and (decoder := self.graphs.decoder_for(batch)):
            context = self.kv_cache.bind(batch, self.graphs.static_inputs)
        else:
            decoder, context = self.decoder, self.kv_cache.bind(batch)
        if device_tokens is not None:
            context.tokens[: len(plan)] = device_tokens
        logits, checksums = run_decoder(decoder, context, plan)
        return logits[: sum(chunk.num_logits for chunk in plan)], checksums

    def _launch_next_decodes(self, plan: Plan, in_flight: list[_InFlightBatch]) -> _DecodesAhead | None:
        decodes = [_next_decode(chunk) for chunk in plan if chunk.decode_follows]
        if not (decodes and self.graphs):
            return None
        request_ids = (chunk.request_id for batch in in_flight for chunk in batch.sampled_chunks)
        row_of_request = {request_id: row for row, request_id in enumerate(request_ids)}
        sampled_tokens = torch.cat([batch.samples.tokens for batch in in_flight if batch.samples])
        tokens = _select_rows(sampled_tokens, [row_of_request[chunk.request_id] for chunk in decodes])
        rows = {_identity(chunk): row for row, chunk in enumerate(decodes)}
        try:
            logits, _ = self._forward(decodes, tokens)
        except Exception as error:
            # The decodes may have overwritten a state that this step read, so it could not be run again.
            return _DecodesAhead(rows, error)
        return _DecodesAhead(rows, logits)


def _sample(plan: Plan, logits: Tensor, checksums: Tensor | None = None) -> _InFlightBatch:
    wait_for_checksums = download([checksums]) if checksums is not None and len(checksums) else None
    prompt_logprobs, logits = score_prompts(plan, logits)
    metadata = [chunk.sampling for chunk in plan if chunk.sampling]
    samples = sample(process_logits(logits, metadata), logits, metadata) if metadata else None
    return _InFlightBatch(plan, samples, wait_for_checksums, prompt_logprobs)


def _select_rows(tensor: Tensor, rows: list[int]) -> Tensor:
    """Indexing by the list itself would wait for the device."""
    if rows == list(range(len(rows))):
        return tensor[: len(rows)]
    (indices,) = upload([np.array(rows)], tensor.device)
    return tensor[indices]


def _is_decode_only(plan: Plan) -> bool:
    return all(len(chunk.tokens) == 1 and chunk.sampling for chunk in plan)


def _next_decode(chunk: Chunk) -> Chunk:
    """Its token is a placeholder, since the host has not seen the real one."""
    group_pages = chunk.group_pages and chunk.group_pages.of_next_decode()
    return replace(chunk, tokens=array("i", [0]), start=chunk.start + 1, group_pages=group_pages)


def _identity(chunk: Chunk) -> tuple[int, ...]:
    """A decode that ran ahead stands for a planned one only if these match, so that its KV is still valid.

    `admitted_step` is here because a page that was freed and allocated again may have been overwritten.
    """
    span = chunk.start // PAGE_SIZE
    written = [chunk.pages[span]]
    if chunk.group_pages and (state := chunk.group_pages.state):
        written += [page for _, target in state.targets for page in target]
    return chunk.request_id, chunk.admitted_step, chunk.start, len(chunk.tokens), *written
