"""The prefix cache: it gives sequences their pages, and offers what they have computed to later ones."""

import json
from array import array
from bisect import bisect_left
from collections.abc import Callable, Iterator

from longreach_engine.cache.allocator import PageAllocator
from longreach_engine.cache.entries import Entry, Node
from longreach_engine.cache.groups import HeldKV, HeldState
from longreach_engine.cache.index import PrefixIndex
from longreach_engine.cache.levels import LowerLevels, Placed
from longreach_engine.cache.lookup import Hit, count_matched, last_resume_point
from longreach_engine.cache.page_table import PageTable
from longreach_engine.config import PAGE_SIZE, pages_for
from longreach_engine.layout import KVLayout

_EVICTED_HASHES_PER_PAGE = 8  # how many evicted hashes are remembered, for each page of the cache


class PrefixCache:
    def __init__(
        self,
        pages: int,
        identity: str,
        layout: KVLayout,
        lower: LowerLevels,
        digest: Callable[[bytes], bytes] | None = None,
        span_size: int = PAGE_SIZE,
    ) -> None:
        """`identity` is a hash of the weights, position rule and KV dtype that fill these pages."""
        self.layout, self.lower, self.span_size, self._identity = layout, lower, span_size, identity
        self.allocator = PageAllocator(pages, self._evict)
        groups = len(layout.attention) + bool(layout.state)
        self.index = PrefixIndex(groups, _EVICTED_HASHES_PER_PAGE * pages, digest)

    def new_page_table(self, tokens: "array[int]", tier: int, namespace: tuple[str, ...]) -> PageTable:
        scope = json.dumps({"model": self._identity, "tier": tier, "namespace": namespace})
        attention = [HeldKV(group, self.span_size, self.allocator) for group in self.layout.attention]
        state = HeldState(self.layout.state, self.span_size, self.allocator) if self.layout.state else None
        return PageTable(scope.encode(), tokens, self.span_size, attention, state)

    # Starting a sequence

    def estimate_hit(self, table: PageTable, at_most: int) -> int:
        """How many spans would hit in memory. It trusts the hashes, and so need not read every span."""
        known, nodes = self.index.count_known(table, at_most), self.index.nodes
        if self.layout.keeps_all:
            return known
        return last_resume_point(
            table, known, lambda span, group: (node := nodes.get(table.hashes[span])) and node.entries[group]
        )

    def estimate_pages(self, table: PageTable, hit_spans: int, is_held: Callable[[Entry], object]) -> int:
        """At most how many pages a sequence adds to those that are held, if it has such a hit."""

        def is_unshared(span_hash: bytes) -> bool:
            entry = (node := self.index.nodes.get(span_hash)) and node.entries[0]
            return not (entry and is_held(entry))

        shared = bisect_left(table.hashes, True, hi=hit_spans, key=is_unshared)
        return self.layout.min_pages(len(table.tokens), self.span_size) - shared * self.layout.pages_per_span

    def find(self, table: PageTable, at_most: int, at_most_below: int) -> Hit:
        """The longest hit of up to `at_most` spans. The lower levels may supply the first `at_most_below`."""
        nodes = self.index.match(table, at_most)
        below = min(at_most, at_most_below) if self.lower.levels else 0

        def has(span: int, group: int) -> object:
            in_memory = span < len(nodes) and nodes[span].entries[group]
            return in_memory or (span < below and self.lower.has(table, span, group))

        matched = count_matched(table, max(len(nodes), below), has)
        spans = last_resume_point(table, matched, has)
        if not self.layout.pages_per_span:  # no group would have ended the match
            matched = max(len(nodes), spans)
        return Hit(spans, matched, nodes[:spans])

    def allocate(self, table: PageTable, hit: Hit) -> list[Placed] | None:
        """Start an empty table at a hit. Returns the entries that must come from the lower levels.

        If the pages do not all fit, it changes nothing and returns None.
        """
        found = [
            [hit.entry(span, index) for span in group.needed(hit.spans)]
            for index, group in enumerate(table.groups)
        ]
        needed = sum(
            group.pages_to_start(hit.spans, len(table.tokens))
            + group.entry_pages * sum(not (entry and entry.references) for entry in entries)
            for group, entries in zip(table.groups, found, strict=True)
        )
        if needed > self.allocator.available:
            return None
        for entry in filter(None, (entry for entries in found for entry in entries)):
            self.allocator.share(entry).expendable = False  # before any allocation can evict it
        absent = (
            group.needed(hit.spans)[entries.index(None)]
            for group, entries in zip(table.groups, found, strict=True)
            if None in entries
        )
        self._set_nodes(table, hit.nodes[: min(absent, default=hit.spans)])
        table.resumed, table.matched = hit.spans, hit.matched
        table.reused = hit.matched + self.index.count_evicted(table, hit.matched)
        table.checkpoints |= {hit.spans, hit.matched} - {0}  # prompts have been seen to fork here

        to_restore = []
        for index, (group, entries) in enumerate(zip(table.groups, found, strict=True)):
            own = [entry or self.allocator.allocate(group.entry_pages) for entry in entries]
            placed = zip(group.needed(hit.spans), own, strict=True)
            to_restore += [Placed(span, index, entry) for span, entry in placed if not entry.node]
            group.start(hit.spans, own)
        self.grow(table)
        return to_restore

    def copy_partial_hit(self, table: PageTable) -> int:
        """Copy the best partial hit into the span after the full hits. Returns how many tokens it covers."""
        span = len(table.nodes)
        shared, source = self.index.best_child(
            table.last_node, table.span_tokens(span, len(table.tokens) - 1)
        )
        if table.state or not (shared and source and all(source.entries)):
            return 0
        for group, entry in zip(table.attention, source.entries, strict=True):
            assert entry
            for pages in zip(entry.pages, group.entries[span - group.first].pages, strict=True):
                self.lower.storage.copy(*pages)
        return shared

    # Running it

    def grow(self, table: PageTable) -> bool:
        """Give a sequence the least that its next step needs. If that does not fit, change nothing."""
        tokens = len(table.tokens)
        if table.state:
            table.state.trim()
        elif table.slots >= tokens:
            return True
        if sum(group.missing_pages(tokens) for group in table.groups) > self.allocator.available:
            return False
        for group in table.groups:
            group.grow(tokens)
        table.slots = self.span_size * min(group.stop for group in table.attention)
        return True

    def reserve_slots(self, table: PageTable, stop: int) -> int:
        """Give slots to the tokens before position `stop`, as far as there is room. Returns how far."""
        for span in range(table.slots // self.span_size, pages_for(stop, self.span_size)):
            short = [group for group in table.attention if group.stop == span]
            if sum(group.entry_pages for group in short) > self.allocator.available:
                break
            for group in short:
                group.extend(span + 1)
            table.slots += self.span_size
        return min(table.slots, stop)

    def publish(self, table: PageTable, computed: int) -> None:
        """Share the spans that the first `computed` tokens fill, and release what is no longer read."""
        spans = range(len(table.nodes), computed // self.span_size)
        for span in spans:
            node = self.index.add(table.last_node, table.span_tokens(span), self.index.hashes(table)[span])
            if node is None:
                break  # a hash collision: this span and those after it stay private
            self._append_node(table, node)
            for index in range(len(table.groups)):
                self._publish_entry(table, span, index)
        if spans or table.state:
            for group in table.groups:
                group.advance(computed)
        if spans and table.passing_states:
            self._drop_passed_states(table)

    def _publish_entry(self, table: PageTable, span: int, index: int) -> None:
        group, node = table.groups[index], table.nodes[span]
        if not (own := group.written(span)):
            return
        if (first := node.entries[index]) and first is not own:
            group.replace(span, first)
            return
        node.entries[index], own.node = own, node
        if group.keeps_all or any(span in group.needed(spans) for spans in table.checkpoints):
            self.lower.save(table, Placed(span, index, own))
        elif group is table.state:
            table.passing_states[span + 1] = own
        else:
            own.expendable = True

    def _drop_passed_states(self, table: PageTable) -> None:
        for spans in table.passing_states.keys() - table.latest_checkpoints():
            entry = table.passing_states.pop(spans)
            if entry.node and not (entry.references or self.allocator.evictor.is_wanted(entry)):
                self._remove(entry)

    def pin(self, table: PageTable, seconds: float) -> int:
        """Pin the published spans for a time, as far as there is room. Returns how many tokens are pinned."""
        useful = [self.allocator.share(placed.entry) for placed in self._useful_entries(table)]
        pinned = set(useful[: self.allocator.evictor.pin(useful, seconds)])
        for entry in reversed(useful):
            self.allocator.release(entry)

        def has(span: int, group: int) -> bool:
            return table.nodes[span].entries[group] in pinned

        return self.span_size * last_resume_point(table, count_matched(table, len(table.nodes), has), has)

    # Ending it

    def free(self, table: PageTable, computed: int = 0) -> None:
        """Release a sequence's entries, last first, so that a prefix's tail is evicted before its head."""
        self._publish_partial_span(table, computed)
        useful = list(self._useful_entries(table))
        for placed in useful:
            self.allocator.share(placed.entry).expendable = False
        self.lower.keep(table, useful)
        self.allocator.evictor.protect(placed.entry for placed in useful if placed.span < table.reused)
        for group in table.groups:
            for entry in group.held():
                self.allocator.release(entry)
            group.clear()
        for placed in reversed(useful):
            self.allocator.release(placed.entry)
        self._set_nodes(table, [])
        table.slots, table.passing_states = 0, {}

    def _publish_partial_span(self, table: PageTable, computed: int) -> None:
        span, count = divmod(computed, self.span_size)
        if not count or span != len(table.nodes) or table.state:
            return
        tokens = table.span_tokens(span, computed)
        shared, sibling = self.index.best_child(table.last_node, tokens)
        if shared == count and sibling and all(sibling.entries):
            return
        node = self.index.add(table.last_node, tokens, None)
        assert node
        for index, group in enumerate(table.attention):
            node.entries[index] = entry = group.entries[span - group.first]
            entry.node = node

    def _useful_entries(self, table: PageTable) -> Iterator[Placed]:
        """In order, those that resume this sequence at its checkpoints or its end. The rest just age."""
        ends = {spans for spans in table.checkpoints if spans < len(table.nodes)} | table.latest_checkpoints()
        spans_by_group = [
            range(len(table.nodes))
            if group.keeps_all
            else {span for end in ends for span in group.needed(end)}
            for group in table.groups
        ]
        for span, node in enumerate(table.nodes):
            for index, entry in enumerate(node.entries):
                if entry and span in spans_by_group[index]:
                    yield Placed(span, index, entry)

    # The index's references

    def _append_node(self, table: PageTable, node: Node) -> None:
        if table.nodes:
            table.nodes[-1].users -= 1  # its new child keeps it
        table.nodes.append(node)
        node.users += 1

    def _set_nodes(self, table: PageTable, nodes: list[Node]) -> None:
        old, table.nodes = table.nodes, nodes
        if nodes:
            nodes[-1].users += 1
        if old:
            old[-1].users -= 1
            self.index.prune(old[-1])

    def _evict(self, entry: Entry) -> None:
        """Without a span's full-attention KV, its other entries are of no use."""
        assert entry.node
        siblings = entry.node.entries
        index, attention = siblings.index(entry), self.layout.attention
        takes_siblings = index < len(attention) and not attention[index].slides
        for each in [*siblings] if takes_siblings else [entry]:
            if each and not each.references:
                self._remove(each)

    def _remove(self, entry: Entry) -> None:
        node, entry.node = entry.node, None
        assert node
        node.entries[node.entries.index(entry)] = None
        self.allocator.discard(entry)
        self.index.prune(node)
