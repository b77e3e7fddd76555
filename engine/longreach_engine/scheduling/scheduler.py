"""The scheduler knows no phases: it only sees how far each sequence's KV lags its tokens."""

from dataclasses import replace
from itertools import count

from longreach_engine.cache.prefix import PrefixCache
from longreach_engine.config import EngineConfig
from longreach_engine.messages import EngineInfo, FinishReason, Output, Progress, Request, StepReport
from longreach_engine.plan import Plan, Sample, Samples
from longreach_engine.scheduling.admission import describe_admission
from longreach_engine.scheduling.budget import Clock, share_step
from longreach_engine.scheduling.lookahead import Lookahead
from longreach_engine.scheduling.queues import Queues
from longreach_engine.scheduling.sequence import Sequence
from longreach_engine.scheduling.steering import Matcher, Steering


class Scheduler:
    """The limit never exceeds the pool, so the oldest sequence can always finish."""

    def __init__(self, config: EngineConfig, info: EngineInfo, cache: PrefixCache, clock: Clock) -> None:
        self._info, self._cache, self._tiers, self._clock = info, cache, info.tiers, clock
        self._queues = Queues(cache, config.max_running)
        self._lookahead = Lookahead(config, info, cache, clock)
        self._sequences: dict[int, Sequence] = {}
        self._ranks, self._step = count(), 0
        self._report = StepReport()

    @property
    def idle(self) -> bool:
        return not self._sequences

    def add(self, request: Request, matcher: Matcher | None = None) -> None:
        """`matcher` is the request's grammar, compiled."""
        sampling, tier = request.sampling, self._tiers.of(len(request.prompt))
        chain = self._cache.chain(request.prompt[:], tier, request.namespace)
        stops = sampling.stop_tokens(self._info.eos_tokens)
        rank, steering = (sampling.priority, next(self._ranks)), Steering(request, stops, matcher)
        self._sequences[request.id] = Sequence(request, rank, tier, chain, stops, steering)
        self._queues.enqueue(self._sequences[request.id])

    def remove(self, request_id: int) -> None:
        """Forget a request, wherever it is. It may have finished already."""
        if sequence := self._sequences.pop(request_id, None):
            self._queues.remove(sequence)

    def plan(self) -> Plan:
        self._step += 1
        preemptions = self._queues.make_room()
        admissions = [
            describe_admission(each, self._cache, self._clock) for each in self._queues.admit(self._step)
        ]
        self._report = StepReport(admissions=admissions, preemptions=preemptions)
        chunks = self._lookahead.chunks(share_step(self._queues.ready, self._clock, self._step))
        # Decodes that share a prefix lie side by side, so that the kernels read it once for them all.
        return sorted(chunks, key=lambda chunk: (len(chunk.tokens) > 1, chunk.pages))

    def advance(self, plan: Plan, samples: Samples) -> StepReport:
        if any(len(chunk.tokens) > 1 for chunk in plan):
            self._clock.observe(((chunk.start, len(chunk.tokens)) for chunk in plan), samples.seconds)
        outputs, progress, tier_changes, right_guesses = [], [], 0, 0
        for chunk in plan:
            sequence = self._sequences.get(chunk.request_id)
            if not sequence or (chunk.guessed and not sequence.goes_on_with(chunk)):
                continue
            right_guesses += chunk.guessed
            self._queues.record(sequence, len(chunk.tokens))
            if chunk.scoring:
                sequence.scores[chunk.start :] = samples.scores[chunk.request_id]
            if chunk.draw:
                outputs.append(self._extend(sequence, samples.drawn[chunk.key]))
                tier_changes += sequence.tier != chunk.tier
            elif not sequence.generated:
                progress.append(Progress(chunk.request_id, sequence.computed, sequence.cached_tokens))
        return replace(
            self._report,
            outputs=outputs,
            progress=progress,
            tier_changes=tier_changes,
            guesses=sum(chunk.guessed for chunk in plan),
            right_guesses=right_guesses,
            evictions=self._cache.allocator.idle.evictions(),
            load=self._queues.load,
        )

    def _extend(self, sequence: Sequence, sample: Sample | None) -> Output:
        request, scale = sequence.request, self._tiers.scale(sequence.tier)
        reason: FinishReason | None = "error"
        if request.sampling.keep_seconds and not sequence.generated:
            sequence.kept_tokens = self._cache.keep(sequence.chain, request.sampling.keep_seconds)
        if sample:
            sequence.chain.tokens.append(sample.token)
            sequence.steering.record(sample.token)
            reason = self._finish_reason(sequence, sample.token)
        if reason:
            self.remove(request.id)
        elif (tier := self._tiers.of(sequence.length)) != sequence.tier:
            # Every key changes with the scale, so the sequence starts over, as if preempted.
            self._queues.remove(sequence)
            sequence.tier = tier
            sequence.chain = self._cache.chain(sequence.chain.tokens, tier, request.namespace)
            self._queues.requeue(sequence)
        token, logprobs = (sample.token, sample.logprobs) if sample else (-1, None)
        scores = tuple(sequence.scores) if sequence.generated == 1 else ()
        return Output(
            request.id, token, logprobs, reason, sequence.cached_tokens, scale, scores, sequence.kept_tokens
        )

    def _finish_reason(self, sequence: Sequence, token: int) -> FinishReason | None:
        if sequence.steering.failed:
            return "error"
        if token in sequence.stop_tokens or sequence.steering.complete:
            return "stop"
        return "length" if sequence.tokens_left(self._info.limit) == 0 else None
