"""Which sequences hold pages: admission, preemption and release."""

from bisect import insort
from operator import attrgetter

from longreach_engine.cache.prefix import PrefixCache
from longreach_engine.messages import Load
from longreach_engine.scheduling.sequence import Sequence

_RANK = attrgetter("rank")
_RESTORE_WAIT = 0.01  # seconds, when there is nothing else to do; a new request may wait this long


class Queues:
    """A running sequence has a slot for each of its tokens; a waiting one holds nothing."""

    def __init__(self, cache: PrefixCache, max_running: int) -> None:
        self.running: list[Sequence] = []  # both in order of rank
        self.waiting: list[Sequence] = []
        self._cache, self._max_running = cache, max_running
        self._returning: set[Sequence] = set()
        self._starting: list[Sequence] = []  # running, but not yet told what the cache had
        self._changed = False  # whether another try at admission could end differently

    @property
    def load(self) -> Load:
        allocator, idle = self._cache.allocator, self._cache.allocator.idle
        sizes = {level.name: level.size for level in self._cache.lower.levels}
        return Load(len(self.running), len(self.waiting), allocator.held, len(idle), idle.kept, sizes)

    @property
    def ready(self) -> list[Sequence]:
        return [sequence for sequence in self.running if not sequence.restore]

    def enqueue(self, sequence: Sequence) -> None:
        insort(self.waiting, sequence, key=_RANK)
        self._changed = True

    def requeue(self, sequence: Sequence) -> None:
        """Enqueue a sequence in mid-reply, which younger ones must make room for."""
        self.enqueue(sequence)
        self._returning.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Take a sequence out of its queue. Its finished pages stay in the cache."""
        (self.running if sequence.chain.pages else self.waiting).remove(sequence)
        if sequence.restore:
            sequence.restore.end()
            sequence.restore = None
            self._starting.remove(sequence)
        self._cache.detach(sequence.chain, sequence.computed)
        self._returning.discard(sequence)
        sequence.computed = 0
        self._changed = True

    def record(self, sequence: Sequence, count: int) -> None:
        """Note that the KV of `count` more tokens is written."""
        self._changed |= sequence.lag > 1 or sequence.length % self._cache.page_size == 0
        sequence.computed += count
        self._cache.publish(sequence.chain, sequence.computed)

    def make_room(self) -> int:
        """Give each new token a slot, preempting the youngest sequences. Returns how many."""
        before = len(self.waiting)
        for sequence in self.running:  # shrinks from its end, never before `sequence`
            while sequence.chain.pages and not self._cache.grow(sequence.chain):
                self._preempt_youngest()
        need = 0
        for sequence in sorted(self._returning, key=_RANK):
            need += sequence.chain.pages_needed()
            while (
                need > self._cache.allocator.available
                and self.running
                and self.running[-1].rank > sequence.rank
            ):
                self._preempt_youngest()
        self._returning.clear()
        return len(self.waiting) - before

    def _preempt_youngest(self) -> None:
        youngest = self.running[-1]
        self.remove(youngest)
        self.enqueue(youngest)

    def admit(self, step: int) -> list[Sequence]:
        """Start the waiting sequences that fit, and return those that are ready for the first time."""
        if self._changed and self.waiting:
            self._attach_waiting(step)
        if self._starting and not self.ready and (restore := self._starting[0].restore):
            restore.wait(_RESTORE_WAIT)
        ended = [each for each in self._starting if not each.restore or each.restore.over]
        fresh = [sequence for sequence in ended if sequence.hits is None]
        for sequence in ended:
            self._settle(sequence)
        return fresh

    def _settle(self, sequence: Sequence) -> None:
        self._starting.remove(sequence)
        hits = {"memory": sequence.computed}
        if sequence.restore:
            restored = sequence.restore.end()
            hits |= {level: pages * self._cache.page_size for level, pages in restored.items()}
            self.record(sequence, restored.total() * self._cache.page_size)
            sequence.restore, sequence.chain.proven = None, sequence.chain.published
        sequence.hits = sequence.hits or hits

    def _attach_waiting(self, step: int) -> None:
        self._changed = False
        unwritten = {key for sequence in self.running for key in self._unwritten_keys(sequence)}
        blocked, spare = False, self._cache.allocator.pages
        for sequence in self.waiting[:]:
            if len(self.running) >= self._max_running:
                break
            need = sequence.chain.pages_needed()
            if need > spare or self._should_follow(sequence, unwritten):
                continue
            hits = self._cache.match(sequence.chain)
            if sequence.unscored:  # the cache holds no logits
                del hits[len(sequence.scores) // self._cache.page_size :]
            if self._cache.attach(sequence.chain, hits):
                self._start(sequence, step)
                unwritten.update(self._unwritten_keys(sequence))
                spare -= need if blocked else 0
            elif not blocked:
                # Later arrivals may pass it, but only into pages that it will not need.
                blocked = True
                passed = sum(len(other.chain.pages) for other in self.running if other.rank > sequence.rank)
                spare -= need + passed

    def _start(self, sequence: Sequence, step: int) -> None:
        self.waiting.remove(sequence)
        insort(self.running, sequence, key=_RANK)
        self._starting.append(sequence)
        sequence.computed = sequence.chain.published * self._cache.page_size
        sequence.admitted = sequence.last_turn = step
        if not sequence.unscored:
            sequence.restore = self._cache.lower.restore(sequence.chain)
            sequence.computed += 0 if sequence.restore else self._cache.borrow(sequence.chain)

    def _unwritten_keys(self, sequence: Sequence) -> list[bytes]:
        return self._cache.keys(sequence.chain)[sequence.computed // self._cache.page_size :]

    def _should_follow(self, sequence: Sequence, unwritten: set[bytes]) -> bool:
        """Whether a running sequence is about to write a page that this one could then reuse."""
        if sequence.awaited not in unwritten:
            keys = reversed(self._cache.reusable_keys(sequence.chain) if unwritten else [])
            sequence.awaited = next(filter(unwritten.__contains__, keys), None)
        return sequence.awaited is not None and not sequence.unscored
