"""The waiting and running queues: admission, preemption and release."""

from bisect import insort
from operator import attrgetter

from longreach_engine.cache.prefix import PrefixCache
from longreach_engine.messages import SchedulerStats
from longreach_engine.scheduling.sequence import Sequence

_BY_PRIORITY = attrgetter("priority_key")
_RESTORE_WAIT_SECONDS = 0.01  # when there is nothing else to run; a new request may be delayed by this much


class Queues:
    """A running sequence has a KV slot for each of its tokens. A waiting one holds no pages."""

    def __init__(self, cache: PrefixCache, max_running: int) -> None:
        self.running: list[Sequence] = []  # both sorted by priority key
        self.waiting: list[Sequence] = []
        self._cache, self._max_running = cache, max_running
        self._requeued: set[Sequence] = set()  # waiting after a change of tier
        self._starting: list[Sequence] = []  # running, but their cache hits are not final yet
        self._retry_admission = False  # whether anything has changed that could let a waiting sequence in

    @property
    def stats(self) -> SchedulerStats:
        allocator = self._cache.allocator
        return SchedulerStats(
            running=len(self.running),
            waiting=len(self.waiting),
            pages_in_use=allocator.in_use,
            pages_cached=len(allocator.evictor),
            pages_pinned=allocator.evictor.pinned,
            level_bytes=self._cache.lower.sizes,
        )

    @property
    def ready(self) -> list[Sequence]:
        """The running sequences that are not waiting for pages from a lower level."""
        return [sequence for sequence in self.running if not sequence.restore]

    def enqueue(self, sequence: Sequence) -> None:
        insort(self.waiting, sequence, key=_BY_PRIORITY)
        self._retry_admission = True

    def requeue(self, sequence: Sequence) -> None:
        """Enqueue a sequence in mid-reply. It may preempt those with a higher priority key to get back in."""
        self.enqueue(sequence)
        self._requeued.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Take a sequence out of its queue. The pages that it has computed stay in the prefix cache."""
        (self.running if sequence.page_table.pages else self.waiting).remove(sequence)
        if sequence.restore:
            sequence.restore.finish()
            sequence.restore = None
            self._starting.remove(sequence)
        self._cache.free(sequence.page_table, sequence.computed)
        self._requeued.discard(sequence)
        sequence.computed = 0
        self._retry_admission = True

    def mark_computed(self, sequence: Sequence, count: int) -> None:
        """Note that the KV of `count` more tokens is written."""
        may_fill_page = sequence.uncomputed > 1 or sequence.length % self._cache.page_size == 0
        self._retry_admission |= may_fill_page
        sequence.computed += count
        self._cache.publish(sequence.page_table, sequence.computed)

    def allocate_slots(self) -> int:
        """Give each new token a slot, preempting sequences if need be. Returns how many were preempted."""
        waiting_before = len(self.waiting)
        for sequence in self.running:  # preemption shortens this list from its end, never before `sequence`
            while sequence.page_table.pages and not self._cache.grow(sequence.page_table):
                self._preempt_last()
        needed = 0
        for sequence in sorted(self._requeued, key=_BY_PRIORITY):
            needed += sequence.page_table.pages_needed()
            while (
                needed > self._cache.allocator.available
                and self.running
                and self.running[-1].priority_key > sequence.priority_key
            ):
                self._preempt_last()
        self._requeued.clear()
        return len(self.waiting) - waiting_before

    def _preempt_last(self) -> None:
        """Preempt the youngest sequence of the lowest priority."""
        victim = self.running[-1]
        self.remove(victim)
        self.enqueue(victim)

    def admit(self, step: int) -> list[Sequence]:
        """Start the waiting sequences that fit, and return those that are ready for the first time."""
        if self._retry_admission and self.waiting:
            self._admit_waiting(step)
        if self._starting and not self.ready and (restore := self._starting[0].restore):
            restore.wait(_RESTORE_WAIT_SECONDS)
        started = [sequence for sequence in self._starting if not sequence.restore or sequence.restore.done]
        first_time = [sequence for sequence in started if sequence.hits is None]
        for sequence in started:
            self._finish_start(sequence)
        return first_time

    def _admit_waiting(self, step: int) -> None:
        """Later arrivals may pass a sequence that does not fit, but only into pages it will not need."""
        self._retry_admission = False
        pending = {page_hash for sequence in self.running for page_hash in self._pending_hashes(sequence)}
        blocked, spare_pages = False, self._cache.allocator.pages
        for sequence in self.waiting[:]:
            if len(self.running) >= self._max_running:
                break
            needed = sequence.page_table.pages_needed()
            if needed > spare_pages or self._waits_for_shared_prefix(sequence, pending):
                continue
            hits = self._cache.match(sequence.page_table)
            if sequence.needs_prompt_logprobs:  # the cache holds no logits
                del hits[len(sequence.prompt_logprobs) // self._cache.page_size :]
            if self._cache.allocate(sequence.page_table, hits):
                self._start(sequence, step)
                pending.update(self._pending_hashes(sequence))
                if blocked:
                    spare_pages -= needed
            elif not blocked:
                blocked = True
                already_passed = (
                    other for other in self.running if other.priority_key > sequence.priority_key
                )
                spare_pages -= needed + sum(len(other.page_table.pages) for other in already_passed)

    def _start(self, sequence: Sequence, step: int) -> None:
        self.waiting.remove(sequence)
        insort(self.running, sequence, key=_BY_PRIORITY)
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

    def _pending_hashes(self, sequence: Sequence) -> list[bytes]:
        """Of the full pages that a running sequence has yet to write."""
        return self._cache.hashes(sequence.page_table)[sequence.computed // self._cache.page_size :]

    def _waits_for_shared_prefix(self, sequence: Sequence, pending: set[bytes]) -> bool:
        """Whether a running sequence is about to write a page that this one could then reuse."""
        if sequence.awaited_hash not in pending:
            hashes = self._cache.reusable_hashes(sequence.page_table) if pending else []
            sequence.awaited_hash = next(filter(pending.__contains__, reversed(hashes)), None)
        return sequence.awaited_hash is not None and not sequence.needs_prompt_logprobs
