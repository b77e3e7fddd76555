"""The scheduler. It has no prefill or decode phase: each step computes some of each sequence's missing KV."""

from dataclasses import replace
from itertools import count

from longreach_engine.cache.prefix import PrefixCache
from longreach_engine.config import EngineConfig
from longreach_engine.messages import EngineInfo, FinishReason, Output, Progress, Request, StepReport
from longreach_engine.plan import Plan, SampledToken, StepResult
from longreach_engine.sampling.processors import GrammarMatcher, LogitsProcessors
from longreach_engine.scheduling.budget import allot_tokens
from longreach_engine.scheduling.cache_stats import admission_stats
from longreach_engine.scheduling.cost_model import CostModel
from longreach_engine.scheduling.queues import Queues
from longreach_engine.scheduling.sequence import PriorityKey, Sequence
from longreach_engine.scheduling.speculation import Speculator


class Scheduler:
    """The KV cache always holds one sequence of the limit's length, so the oldest can always finish."""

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
            PriorityKey(request.sampling.priority, next(self._arrivals)),
            tier,
            self._cache.new_page_table(request.prompt[:], tier, request.namespace),
            stop_tokens,
            LogitsProcessors(request, stop_tokens, matcher),
        )
        self._queues.enqueue(sequence)

    def remove(self, request_id: int) -> None:
        """Forget a request, wherever it is. It may have finished already."""
        if sequence := self._sequences.pop(request_id, None):
            self._queues.remove(sequence)

    def plan(self) -> Plan:
        self._step += 1
        preemptions = self._queues.allocate_slots()
        admitted = self._queues.admit(self._step)
        admissions = [admission_stats(sequence, self._cache, self._cost_model) for sequence in admitted]
        self._report = StepReport(admissions=admissions, preemptions=preemptions)
        chunks = self._speculator.chunks(allot_tokens(self._queues.ready, self._cost_model, self._step))
        # Decodes go first, sorted by page table, so that those with a shared prefix are adjacent.
        return sorted(chunks, key=lambda chunk: (len(chunk.tokens) > 1, chunk.pages))

    def advance(self, plan: Plan, result: StepResult) -> StepReport:
        if any(len(chunk.tokens) > 1 for chunk in plan):
            self._cost_model.observe(plan, result.seconds)
        outputs, progress, tier_changes, accepted_draft_tokens = [], [], 0, 0
        for chunk in plan:
            sequence = self._sequences.get(chunk.request_id)
            if not sequence or (chunk.is_draft and not sequence.accepts_draft(chunk)):
                continue
            accepted_draft_tokens += chunk.is_draft
            self._queues.mark_computed(sequence, len(chunk.tokens))
            if chunk.scoring:
                sequence.prompt_logprobs[chunk.start :] = result.prompt_logprobs[chunk.request_id]
            if chunk.sampling:
                outputs.append(self._append_token(sequence, result.sampled[chunk.key]))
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

    def _append_token(self, sequence: Sequence, sampled: SampledToken | None) -> Output:
        request, rope_scale = sequence.request, self._tiers.scale(sequence.tier)
        finish_reason: FinishReason | None = "error"
        if request.sampling.keep_seconds and not sequence.generated:
            sequence.pinned_tokens = self._cache.pin(sequence.page_table, request.sampling.keep_seconds)
        if sampled:
            sequence.page_table.tokens.append(sampled.token)
            sequence.processors.accept(sampled.token)
            finish_reason = self._finish_reason(sequence, sampled.token)
        if finish_reason:
            self.remove(request.id)
        elif (tier := self._tiers.of(sequence.length)) != sequence.tier:
            self._restart_in_tier(sequence, tier)
        return Output(
            request.id,
            sampled.token if sampled else -1,
            sampled.logprobs if sampled else None,
            finish_reason,
            sequence.cached_tokens,
            rope_scale,
            prompt_logprobs=tuple(sequence.prompt_logprobs) if sequence.generated == 1 else (),
            kept_tokens=sequence.pinned_tokens,
        )

    def _restart_in_tier(self, sequence: Sequence, tier: int) -> None:
        """All of a sequence's KV depends on its RoPE scale, so it is recomputed, as after a preemption."""
        self._queues.remove(sequence)
        sequence.tier = tier
        tokens, namespace = sequence.page_table.tokens, sequence.request.namespace
        sequence.page_table = self._cache.new_page_table(tokens, tier, namespace)
        self._queues.requeue(sequence)

    def _finish_reason(self, sequence: Sequence, token: int) -> FinishReason | None:
        if sequence.processors.grammar_failed:
            return "error"
        if token in sequence.stop_tokens or sequence.processors.grammar_complete:
            return "stop"
        return "length" if sequence.tokens_left(self._info.limit) == 0 else None
