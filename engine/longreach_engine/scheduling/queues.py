"""The waiting and running queues: admission, preemption and release."""

from bisect import bisect_left
from collections import Counter
from operator import attrgetter

from longreach_engine.cache.entries import Entry
from longreach_engine.cache.levels import Placed
from longreach_engine.cache.prefix import PrefixCache
from longreach_engine.messages import SchedulerStats
from longreach_engine.scheduling.aging import Aging
from longreach_engine.scheduling.ranking import Ranking
from longreach_engine.scheduling.sequence import Sequence

_RESTORE_WAIT_SECONDS = 0.01  # when there is nothing else to run; a new request may be delayed by this much


class Queues:
    """A running sequence holds the pages that its next step needs, at least. A waiting one holds no pages.

    A sequence that fits starts at once, even past an earlier one that does not fit. That never delays the
    earlier one, which preempts later sequences as soon as doing so makes enough room.
    """

    def __init__(self, cache: PrefixCache, max_running: int) -> None:
        self.running: list[Sequence] = []
        self._sequences: dict[Sequence, None] = {}  # running and waiting, by arrival
        self._cache, self._max_running, self._ranking = cache, max_running, Ranking(cache, max_running)
        self._aging = Aging(lambda sequence, others: self._fits_beside(sequence, _HeldPages(others)))
        self._starting: list[Sequence] = []  # running, but their cache hits are not final yet
        self._retry_admission = False  # whether anything has changed that could let a waiting sequence in
        self._preemptions = 0

    @property
    def stats(self) -> SchedulerStats:
        allocator = self._cache.allocator
        return SchedulerStats(
            running=len(self.running),
            waiting=len(self._sequences) - len(self.running),
            pages_in_use=allocator.in_use,
            pages_cached=allocator.cached,
            pages_pinned=allocator.evictor.pinned,
            level_bytes=self._cache.lower.sizes,
        )

    @property
    def ready(self) -> list[Sequence]:
        """The running sequences that are not waiting for pages from a lower level."""
        return [sequence for sequence in self.running if not sequence.restore]

    def take_preemptions(self) -> int:
        """How many there have been since the last call."""
        preemptions, self._preemptions = self._preemptions, 0
        return preemptions

    def add(self, sequence: Sequence) -> None:
        self._sequences[sequence] = None
        self._retry_admission = True

    def remove(self, sequence: Sequence) -> None:
        self.release(sequence)
        self._aging.forget(sequence)
        del self._sequences[sequence]

    def release(self, sequence: Sequence) -> None:
        """Make a sequence wait. The pages that it has computed stay in the prefix cache."""
        if sequence.is_running:
            self.running.remove(sequence)
        if sequence.restore:
            sequence.restore.finish()
            sequence.restore = None
        if sequence in self._starting:
            self._starting.remove(sequence)
        self._cache.free(sequence.page_table, sequence.computed)
        sequence.computed = 0
        self._retry_admission = True

    def mark_computed(self, sequence: Sequence, count: int) -> None:
        """Note that the KV of `count` more tokens is written."""
        may_fill_page = sequence.uncomputed > 1 or sequence.length % self._cache.span_size == 0
        self._retry_admission |= may_fill_page
        sequence.computed += count
        self._cache.publish(sequence.page_table, sequence.computed)

    def age(self, seconds: float) -> None:
        self._retry_admission |= self._aging.advance(self._sequences, seconds)

    def allocate_slots(self, step: int) -> None:
        """Give each new token a slot. If pages run out, preempt the last sequences."""
        short = [sequence for sequence in self.running if not self._cache.grow(sequence.page_table)]
        if not short:
            return
        self._rank(step)
        for sequence in self.running:  # preemption shortens this list from its end, never before `sequence`
            while sequence.is_running and not self._cache.grow(sequence.page_table):
                self._preempt(self.running[-1])

    def admit(self, step: int) -> list[Sequence]:
        """Start the waiting sequences that fit, and return those that are ready for the first time."""
        if self._retry_admission and len(self._sequences) > len(self.running):
            self._admit_waiting(step)
        if self._starting and not self.ready and (restore := self._starting[0].restore):
            restore.wait(_RESTORE_WAIT_SECONDS)
        started = [sequence for sequence in self._starting if not sequence.restore or sequence.restore.done]
        first_time = [sequence for sequence in started if sequence.hits is None]
        for sequence in started:
            self._finish_start(sequence)
        return [sequence for sequence in first_time if sequence.is_running]

    def _rank(self, step: int) -> list[Sequence]:
        """Put the running sequences in order, and return all of them in order."""
        ranked = self._ranking.order(self._sequences, step)
        self.running = [sequence for sequence in ranked if sequence.is_running]
        return ranked

    def _preempt(self, victim: Sequence) -> None:
        self.release(victim)
        self._preemptions += 1

    def _admit_waiting(self, step: int) -> None:
        ranked, self._retry_admission = self._rank(step), False
        pending = self._pending_hashes(self.running)
        earlier = _HeldPages([])  # `self.running[len(earlier.sequences) :]` come later, and may be preempted
        for sequence in ranked:
            if len(earlier.sequences) == self._max_running:
                break
            if not sequence.is_running:
                later = len(self.running) - len(earlier.sequences)
                if not self._should_start(sequence, earlier, later > 0, pending):
                    continue
                running_before = len(self.running)
                to_restore = self._allocate(sequence, len(earlier.sequences))
                if len(self.running) < running_before:
                    pending = self._pending_hashes(self.running)
                if to_restore is None:  # only after a hash collision, which the estimate takes for a hit
                    continue
                self.running.insert(len(earlier.sequences), sequence)
                self._start(sequence, to_restore, step)
                pending |= self._pending_hashes([sequence])
            earlier.sequences.append(sequence)

    def _should_start(
        self, sequence: Sequence, earlier: "_HeldPages", can_preempt: bool, pending: dict[bytes, Sequence]
    ) -> bool:
        """Whether it fits beside the earlier sequences. This costs about the logarithm of its length."""
        table = sequence.page_table
        hit = self._cache.estimate_hit(table, sequence.reusable_spans)
        writer = pending.get(table.hashes[hit]) if hit < sequence.reusable_spans else None
        if writer and writer.priority_key.priority <= sequence.priority_key.priority:
            self._share_prefix(sequence, writer)
            return False
        return self._fits(sequence, hit) or (can_preempt and self._fits_beside(sequence, earlier))

    def _fits_beside(self, sequence: Sequence, others: "_HeldPages") -> bool:
        """Whether it could start if only those were running."""
        table, cache = sequence.page_table, self._cache
        others.collect()
        hit = cache.estimate_hit(table, sequence.reusable_spans)
        needed = cache.estimate_pages(table, hit, others.entries.__contains__)
        return needed <= cache.allocator.pages - others.pages and len(others.sequences) < self._max_running

    def _share_prefix(self, waiting: Sequence, writer: Sequence) -> None:
        """Have the sequence that is about to write the next span keep a checkpoint where the two fork."""
        if not self._cache.layout.keeps_all:
            own, other = waiting.page_table.hashes, writer.page_table.hashes
            spans = range(min(waiting.reusable_spans, len(other)))
            writer.page_table.checkpoints.add(
                bisect_left(spans, True, key=lambda span: own[span] != other[span])
            )

    def _allocate(self, sequence: Sequence, keep_running: int) -> list[Placed] | None:
        """Get a sequence a running slot and its pages, preempting all but the first few if need be."""
        table, cache = sequence.page_table, self._cache
        while len(self.running) > keep_running:
            if self._fits(sequence, cache.estimate_hit(table, sequence.reusable_spans)):
                break
            self._preempt(self.running[-1])
        return cache.allocate(table, cache.find(table, sequence.reusable_spans, sequence.restorable_spans))

    def _fits(self, sequence: Sequence, hit_spans: int) -> bool:
        """Whether it can start with no preemption."""
        needed = self._cache.estimate_pages(sequence.page_table, hit_spans, attrgetter("references"))
        return needed <= self._cache.allocator.available and len(self.running) < self._max_running

    def _start(self, sequence: Sequence, to_restore: list[Placed], step: int) -> None:
        table = sequence.page_table
        self._starting.append(sequence)
        sequence.computed = len(table.nodes) * self._cache.span_size
        sequence.admitted_step = sequence.last_turn = step
        if to_restore:
            sequence.restore = self._cache.lower.restore(table, to_restore)
        elif not sequence.needs_prompt_logprobs:
            sequence.computed += self._cache.copy_partial_hit(table)

    def _finish_start(self, sequence: Sequence) -> None:
        """Take over the restored pages, if any, and record the sequence's hits."""
        self._starting.remove(sequence)
        table, hits = sequence.page_table, Counter(memory=sequence.computed)
        if sequence.restore:
            levels, first_missing = sequence.restore.finish()
            sequence.restore = None
            if first_missing is not None:  # it looks again, for a shorter hit
                sequence.restorable_spans = first_missing
                return self.release(sequence)
            for span in range(len(table.nodes), table.resumed):
                hits[levels.get(span, "memory")] += table.span_size
            self.mark_computed(sequence, hits.total() - sequence.computed)
        sequence.hits = sequence.hits or dict(hits)

    def _pending_hashes(self, running: list[Sequence]) -> dict[bytes, Sequence]:
        """Of the full spans that these sequences have yet to write, each with the first that will."""
        hashes, size = self._cache.index.hashes, self._cache.span_size
        return {
            each: own for own in reversed(running) for each in hashes(own.page_table)[own.computed // size :]
        }


class _HeldPages:
    """What a growing list of running sequences holds. It is collected only on demand."""

    def __init__(self, sequences: list[Sequence]) -> None:
        self.sequences = sequences
        self.entries: set[Entry] = set()
        self.pages = self._collected = 0

    def collect(self) -> None:
        for sequence in self.sequences[self._collected :]:
            for group in sequence.page_table.groups:
                for entry in group.held():
                    if entry not in self.entries:
                        self.entries.add(entry)
                        self.pages += len(entry.pages)
                    elif group.keeps_all:
                        break  # whoever holds this entry holds those before it
        self._collected = len(self.sequences)
