"""The waiting and running queues: admission, preemption and release."""

from bisect import bisect_left

from longreach_engine.cache.prefix import PrefixCache
from longreach_engine.messages import SchedulerStats
from longreach_engine.scheduling.ranking import MAX_WAIT_SECONDS, Ranking
from longreach_engine.scheduling.sequence import Sequence

_RESTORE_WAIT_SECONDS = 0.01  # when there is nothing else to run; a new request may be delayed by this much


class Queues:
    """A running sequence has a KV slot for each of its tokens. A waiting one holds no pages.

    A sequence that fits starts at once, even past an earlier one that does not fit. That never delays the
    earlier one, which preempts later sequences as soon as doing so makes enough room.
    """

    def __init__(self, cache: PrefixCache, max_running: int) -> None:
        self.running: list[Sequence] = []
        self._sequences: dict[Sequence, None] = {}  # running and waiting, by arrival
        self._cache, self._max_running, self._ranking = cache, max_running, Ranking(cache, max_running)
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
            pages_cached=len(allocator.evictor),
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
        may_fill_page = sequence.uncomputed > 1 or sequence.length % self._cache.page_size == 0
        self._retry_admission |= may_fill_page
        sequence.computed += count
        self._cache.publish(sequence.page_table, sequence.computed)

    def age(self, seconds: float) -> None:
        """Only the oldest sequence ages, so that a backlog of low priority is never promoted all at once."""
        oldest = next(iter(self._sequences), None)
        if oldest and not oldest.is_running:
            oldest.waited_seconds += seconds
            if oldest.waited_seconds >= MAX_WAIT_SECONDS:
                oldest.priority_key = oldest.priority_key._replace(not_overdue=False)
                self._retry_admission = True

    def allocate_slots(self, step: int) -> None:
        """Give each new token a slot. If pages run out, preempt the last sequences."""
        if all(self._cache.grow(sequence.page_table) for sequence in self.running):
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
        return first_time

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
        earlier = _HeldPages()  # `self.running[len(earlier.sequences) :]` come later, and may be preempted
        for sequence in ranked:
            if len(earlier.sequences) == self._max_running:
                break
            if not sequence.is_running:
                later = len(self.running) - len(earlier.sequences)
                if not self._should_start(sequence, earlier, later > 0, pending):
                    continue
                running_before = len(self.running)
                started = self._allocate(sequence, len(earlier.sequences))
                if len(self.running) < running_before:
                    pending = self._pending_hashes(self.running)
                if not started:
                    continue
                self.running.insert(len(earlier.sequences), sequence)
                self._start(sequence, step)
                pending |= self._pending_hashes([sequence])
            earlier.sequences.append(sequence)

    def _should_start(
        self, sequence: Sequence, earlier: "_HeldPages", can_preempt: bool, pending: set[bytes]
    ) -> bool:
        """Whether it fits beside the earlier sequences. This costs only the logarithm of its length."""
        table, allocator = sequence.page_table, self._cache.allocator
        cached = self._cache.count_cached(table, sequence.reusable_pages)
        if cached < sequence.reusable_pages and table.hashes[cached] in pending:
            return False  # a running sequence is about to write its next page
        in_use = self._cache.count_cached(table, cached, allocator.is_in_use)
        if table.pages_needed() - in_use <= allocator.available:
            return True
        if not can_preempt:
            return False
        held = earlier.pages()
        shared = self._cache.count_cached(table, in_use, held.__contains__)
        return table.pages_needed() - shared <= allocator.pages - len(held)

    def _allocate(self, sequence: Sequence, keep_running: int) -> bool:
        """Get a sequence a running slot and its pages, preempting all but the first few if need be."""
        hits = self._cache.match(sequence.page_table)[: sequence.reusable_pages]
        while len(self.running) == self._max_running or not self._cache.allocate(sequence.page_table, hits):
            if len(self.running) == keep_running:
                return False  # only after a hash collision, which `count_cached` takes for a hit
            self._preempt(self.running[-1])
        return True

    def _start(self, sequence: Sequence, step: int) -> None:
        self._starting.append(sequence)
        sequence.computed = sequence.page_table.published * self._cache.page_size
        sequence.admitted_step = sequence.last_turn = step
        if sequence.needs_prompt_logprobs:
            return
        sequence.restore = self._cache.lower.restore(sequence.page_table)
        if not sequence.restore:
            sequence.computed += self._cache.copy_partial_hit(sequence.page_table)

    def _finish_start(self, sequence: Sequence) -> None:
        """Take over the restored pages, if any, and record the sequence's hits."""
        self._starting.remove(sequence)
        hits = {"memory": sequence.computed}
        if sequence.restore:
            restored = sequence.restore.finish()
            hits |= {level: pages * self._cache.page_size for level, pages in restored.items()}
            self.mark_computed(sequence, restored.total() * self._cache.page_size)
            sequence.restore = None
            sequence.page_table.reused = sequence.page_table.published
        sequence.hits = sequence.hits or hits

    def _pending_hashes(self, running: list[Sequence]) -> set[bytes]:
        """Of the full pages that these sequences have yet to write."""
        hashes, page_size = self._cache.hashes, self._cache.page_size
        return {each for own in running for each in hashes(own.page_table)[own.computed // page_size :]}


class _HeldPages:
    """The pages of a growing list of running sequences. They are collected only on demand."""

    def __init__(self) -> None:
        self.sequences: list[Sequence] = []
        self._pages: set[int] = set()
        self._collected = 0

    def pages(self) -> set[int]:
        for sequence in self.sequences[self._collected :]:
            own = sequence.page_table.pages  # whoever holds a page holds those before it
            self._pages.update(own[bisect_left(own, True, key=lambda page: page not in self._pages) :])
        self._collected = len(self.sequences)
        return self._pages
