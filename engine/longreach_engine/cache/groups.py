"""What a running sequence holds in each group of layers, and which entries it needs in order to resume.

full attention     every span                         resumes anywhere
sliding attention  the spans in its window            resumes where the window's spans are all cached
recurrent state    a state to read and one to write   resumes at a checkpoint: the state at a span's end
"""

from array import array
from collections.abc import Iterable, Iterator

from longreach_engine.cache.allocator import PageAllocator
from longreach_engine.cache.entries import Entry
from longreach_engine.config import pages_for
from longreach_engine.layout import AttentionGroup, StateGroup
from longreach_engine.plan import StateUpdate, Window


class HeldKV:
    """The entries of consecutive spans, from `first` on."""

    def __init__(self, group: AttentionGroup, span_size: int, allocator: PageAllocator) -> None:
        self.entry_pages, self.keeps_all = group.pages, not group.slides
        self._group, self._span_size, self._allocator = group, span_size, allocator
        self.first = 0
        self.entries: list[Entry] = []
        self.pages = array("i")  # theirs, end to end

    @property
    def stop(self) -> int:
        return self.first + len(self.entries)

    def needed(self, spans: int) -> range:
        """The spans whose entries it takes to resume after that many."""
        return range(self._group.first_span(spans * self._span_size, self._span_size), spans)

    def pages_to_start(self, spans: int, tokens: int) -> int:
        """Besides the entries that it resumes from."""
        return (self._min_stop(self.needed(spans).start, tokens) - spans) * self.entry_pages

    def start(self, spans: int, entries: list[Entry]) -> None:
        self.first = spans - len(entries)
        self._append(entries)

    def missing_pages(self, tokens: int) -> int:
        """What `grow` would allocate."""
        return max(self._min_stop(self.first, tokens) - self.stop, 0) * self.entry_pages

    def grow(self, tokens: int) -> None:
        """Hold the least that a sequence of that length can go on with."""
        self.extend(self._min_stop(self.first, tokens))

    def extend(self, stop: int) -> None:
        self._append([self._allocator.allocate(self.entry_pages) for _ in range(self.stop, stop)])

    def written(self, span: int) -> Entry | None:
        return self.entries[span - self.first] if span >= self.first else None

    def replace(self, span: int, shared: Entry) -> None:
        """Use the copy that another sequence wrote first."""
        index, size = span - self.first, self.entry_pages
        self._allocator.release(self.entries[index])
        self.entries[index] = self._allocator.share(shared)
        self.pages[index * size : (index + 1) * size] = shared.pages

    def advance(self, computed: int) -> None:
        """Release what has left the window."""
        if count := self.needed(computed // self._span_size).start - self.first:
            for entry in self.entries[:count]:
                self._allocator.release(entry)
            del self.entries[:count], self.pages[: count * self.entry_pages]
            self.first += count

    def held(self) -> Iterator[Entry]:
        """Last first."""
        return reversed(self.entries)

    def clear(self) -> None:
        self.first, self.entries, self.pages = 0, [], array("i")

    def window(self) -> Window:
        return Window(self.first, self.pages[:])

    def _min_stop(self, first: int, tokens: int) -> int:
        return min(pages_for(tokens, self._span_size), first + self._group.min_spans(self._span_size))

    def _append(self, entries: list[Entry]) -> None:
        self.entries += entries
        for entry in entries:
            self.pages += entry.pages


class HeldState:
    """A step never writes the state that it reads, so that one may be a shared checkpoint."""

    keeps_all = False

    def __init__(self, group: StateGroup, span_size: int, allocator: PageAllocator) -> None:
        self.entry_pages, self._span_size, self._allocator = group.pages, span_size, allocator
        self._position = 0
        self._states: dict[int, Entry] = {}  # by position: the current one, and those that the step writes
        self._spares: list[Entry] = []

    def needed(self, spans: int) -> range:
        return range(max(spans - 1, 0), spans)

    def pages_to_start(self, spans: int, tokens: int) -> int:
        return self.entry_pages

    def start(self, spans: int, entries: list[Entry]) -> None:
        self._position = spans * self._span_size
        self._states = dict.fromkeys([self._position], entries[0]) if entries else {}

    def trim(self) -> None:
        """Release the states of rejected draft tokens, and the spares beyond what the next steps need."""
        self._spares += [self._states.pop(each) for each in list(self._states) if each > self._position]
        while len(self._spares) > self._wanted_spares():
            self._allocator.release(self._spares.pop())

    def missing_pages(self, tokens: int) -> int:
        return 0 if self._spares else self.entry_pages

    def grow(self, tokens: int) -> None:
        self.reserve(1)
        self.reserve(self._wanted_spares())

    def _wanted_spares(self) -> int:
        """Two steps write two states. The second may overwrite the first one's source, if that is private."""
        source = self._states.get(self._position)
        return 1 if source and not source.node else 2

    def reserve(self, count: int) -> bool:
        """Hold that many spares, if there is room."""
        missing = count - len(self._spares)
        if missing * self.entry_pages > self._allocator.available:
            return False
        self._spares += [self._allocator.allocate(self.entry_pages) for _ in range(missing)]
        return True

    def reserve_next_decode(self) -> bool:
        return self.reserve(self._wanted_spares())

    def plan(self, start: int, stop: int, checkpoints: Iterable[int], decode_follows: bool) -> StateUpdate:
        """Choose a chunk's targets: its end, and as many of these positions as there is room for."""
        positions = [stop]
        self._states[stop] = self._spares.pop(0)
        for position in checkpoints:
            if position not in positions and self.reserve(1):
                positions.append(position)
                self._states[position] = self._spares.pop()
        source = self._states.get(start)
        next_target = (self._spares[0] if self._spares else source) if decode_follows else None
        targets = tuple((position, self._states[position].pages) for position in sorted(positions))
        return StateUpdate(
            source.pages if source else None, targets, next_target.pages if next_target else None
        )

    def written(self, span: int) -> Entry | None:
        return self._states.get((span + 1) * self._span_size)

    def replace(self, span: int, shared: Entry) -> None:
        """Its own copy stays private, since a decode that runs ahead may be reading it."""

    def advance(self, computed: int) -> None:
        """The state at `computed` becomes the current one."""
        self._position = computed
        for position in [each for each in self._states if each < computed]:
            entry = self._states.pop(position)
            if entry.node:
                self._allocator.release(entry)
            else:
                self._spares.append(entry)

    def held(self) -> Iterator[Entry]:
        return iter([*self._spares, *self._states.values()])

    def clear(self) -> None:
        self._position, self._states, self._spares = 0, {}, []


type Held = HeldKV | HeldState
