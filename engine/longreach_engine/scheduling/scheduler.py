"""The scheduler. It has no prefill or decode phase: each step computes some of each sequence's missing KV."""

import logging
from array import array
from dataclasses import replace
from itertools import count

from longreach_engine.cache.checkpoints import likely_forks
from longreach_engine.cache.page_table import PageTable
from longreach_engine.cache.prefix import PrefixCache
from longreach_engine.config import EngineConfig
from longreach_engine.errors import EngineError
from longreach_engine.messages import EngineInfo, Failure, FinishReason, Output, Progress, Request, StepReport
from longreach_engine.plan import Chunk, Plan, SampledToken, StepResult
from longreach_engine.sampling.processors import GrammarMatcher, LogitsProcessors
from longreach_engine.scheduling.budget import allot_tokens
from longreach_engine.scheduling.cache_stats import admission_stats
from longreach_engine.scheduling.cost_model import CostModel
from longreach_engine.scheduling.queues import Queues
from longreach_engine.scheduling.sequence import PriorityKey, Sequence
from longreach_engine.scheduling.speculation import Speculator

_log = logging.getLogger(__name__)


def describe_failure(request_id: int, error: BaseException) -> Failure:
    """An unexpected error is logged in full. Its client is told only its type."""
    if not isinstance(error, EngineError):
        _log.error("A request failed in the engine.", exc_info=error)
        error = EngineError(f"The engine failed on this request with {type(error).__name__}; see its log.")
    return Failure(request_id, error)


class Scheduler:
    """The KV cache always holds one sequence of the limit's length, so the first can always finish."""

    def __init__(
        self, config: EngineConfig, info: EngineInfo, cache: PrefixCache, cost_model: CostModel
    ) -> None:
        self._info, self._cache, self._tiers, self._cost_model = info, cache, info.tiers, cost_model
        self._queues = Queues(cache, config.max_running)
        self._speculator = Speculator(config, info, cache, cost_model)
        self._sequences: dict[int, Sequence] = {}
        self._arrivals, self._step = count(), 0
        self._report = StepReport()  # begun by `plan`, and completed by `advance`

    @property
    def idle(self) -> bool:
        return not self._sequences

    def add(self, request: Request, matcher: GrammarMatcher | None = None) -> None:
        """`matcher` is the request's grammar, compiled."""
        tier = self._tiers.of(len(request.prompt))
        stop_tokens = request.sampling.stop_tokens(self._info.eos_tokens)
        self._sequences[request.id] = sequence = Sequence(
            request,
            PriorityKey(True, request.sampling.priority, next(self._arrivals)),
            tier,
            self._new_page_table(request, request.prompt[:], tier),
            stop_tokens,
            LogitsProcessors(request, stop_tokens, matcher),
        )
        self._queues.add(sequence)

    def remove(self, request_id: int) -> None:
        """Forget a request, wherever it is. It may have finished already."""
        if sequence := self._sequences.pop(request_id, None):
            self._queues.remove(sequence)

    def plan(self) -> Plan:
        self._step += 1
        self._queues.allocate_slots(self._step)
        admitted = self._queues.admit(self._step)
        admissions = [admission_stats(sequence, self._cache, self._cost_model) for sequence in admitted]
        self._report = StepReport(admissions=admissions, preemptions=self._queues.take_preemptions())
        counts = allot_tokens(self._queues.ready, self._cost_model, self._step)
        chunks = self._speculator.chunks(counts, self._fail)
        # Decodes go first, sorted by page table, so that those with a shared prefix are adjacent.
        return sorted(chunks, key=lambda chunk: (len(chunk.tokens) > 1, chunk.pages))

    def advance(self, plan: Plan, result: StepResult) -> StepReport:
        if not result.errors and any(len(chunk.tokens) > 1 for chunk in plan):
            self._cost_model.observe(plan, result.seconds)
        self._queues.age(result.seconds)
        outputs, progress, tier_changes, accepted_draft_tokens = [], [], 0, 0
        for chunk in plan:
            sequence = self._sequences.get(chunk.request_id)
            if not sequence or (chunk.is_draft and not sequence.accepts_draft(chunk)):
                continue
            accepted_draft_tokens += chunk.is_draft
            try:
                sampled = self._take_result(sequence, chunk, result)
            except Exception as error:
                self._fail(sequence, error)
                continue
            if sampled:
                outputs.append(self._append_token(sequence, sampled))
                tier_changes += sequence.tier != chunk.tier
            elif not sequence.generated:
                progress.append(Progress(chunk.request_id, sequence.computed, sequence.cached_tokens))
        return replace(
            self._report,
            outputs=outputs,
            progress=progress,
            tier_changes=tier_changes,
            draft_tokens=sum(chunk.is_draft for chunk in plan),
            accepted_draft_tokens=accepted_draft_tokens,
            evictions=self._cache.allocator.evictor.take_eviction_ages(),
            stats=self._queues.stats,
        )

    def _take_result(self, sequence: Sequence, chunk: Chunk, result: StepResult) -> SampledToken | None:
        """A chunk's KV enters the cache only if nothing went wrong, since one NaN spoils its neighbours."""
        if chunk.request_id in result.errors:
            raise result.errors[chunk.request_id]
        if chunk.key in result.sampled and result.sampled[chunk.key] is None:
            raise EngineError(
                f"The model computed NaN or infinity within the first {chunk.start + len(chunk.tokens)} "
                f"tokens, or no token was allowed. It runs in {self._info.dtype}; a wider --dtype may help."
            )
        sampled = result.sampled[chunk.key] if chunk.sampling else None
        if sampled:
            sequence.processors.accept(sampled.token)
        if chunk.scoring:
            sequence.prompt_logprobs[chunk.start :] = result.prompt_logprobs[chunk.request_id]
        self._queues.mark_computed(sequence, len(chunk.tokens))
        return sampled

    def _fail(self, sequence: Sequence, error: Exception) -> None:
        sequence.computed = 0  # so that the page it was writing is not kept for partial hits
        self.remove(sequence.request.id)
        self._report.failures.append(describe_failure(sequence.request.id, error))

    def _append_token(self, sequence: Sequence, sampled: SampledToken) -> Output:
        request, rope_scale = sequence.request, self._tiers.scale(sequence.tier)
        if request.sampling.keep_seconds and not sequence.generated:
            sequence.pinned_tokens = self._cache.pin(sequence.page_table, request.sampling.keep_seconds)
        sequence.page_table.tokens.append(sampled.token)
        if finish_reason := self._finish_reason(sequence, sampled.token):
            self.remove(request.id)
        elif (tier := self._tiers.of(sequence.length)) != sequence.tier:
            self._restart_in_tier(sequence, tier)
        return Output(
            request.id,
            sampled.token,
            sampled.logprobs,
            finish_reason,
            sequence.cached_tokens,
            rope_scale,
            prompt_logprobs=tuple(sequence.prompt_logprobs) if sequence.generated == 1 else (),
            kept_tokens=sequence.pinned_tokens,
        )

    def _restart_in_tier(self, sequence: Sequence, tier: int) -> None:
        """All of a sequence's KV depends on its RoPE scale, so it is recomputed, as after a preemption."""
        self._queues.release(sequence)
        sequence.tier = tier
        sequence.page_table = self._new_page_table(sequence.request, sequence.page_table.tokens, tier)

    def _new_page_table(self, request: Request, tokens: "array[int]", tier: int) -> PageTable:
        table = self._cache.new_page_table(tokens, tier, request.namespace)
        if not self._cache.layout.keeps_all:
            end_of_turn = self._info.eos_tokens.union(request.sampling.stop_token_ids)
            table.checkpoints = likely_forks(request.prompt, end_of_turn, table.span_size)
        return table

    def _finish_reason(self, sequence: Sequence, token: int) -> FinishReason | None:
        if token in sequence.stop_tokens or sequence.processors.grammar_complete:
            return "stop"
        return "length" if sequence.tokens_left(self._info.limit) == 0 else None
