"""A sequence's page tables (vLLM's block tables), with the tokens and hashes that identify its spans."""

from array import array
from dataclasses import dataclass, field

from longreach_engine.cache.checkpoints import reply_checkpoints
from longreach_engine.cache.entries import Entry, Node
from longreach_engine.cache.groups import Held, HeldKV, HeldState
from longreach_engine.plan import GroupPages


@dataclass
class PageTable:
    """The scheduler appends to `tokens` and adds to `checkpoints`. The cache maintains the rest."""

    scope: bytes  # the model, tier and namespace; sequences share pages only within one scope
    tokens: "array[int]"
    span_size: int
    attention: list[HeldKV]
    state: HeldState | None
    checkpoints: set[int] = field(default_factory=set)  # after how many spans later prompts may resume
    hashes: list[bytes] = field(default_factory=list)  # of the full spans, for the index in memory
    names: dict[bytes, list[str]] = field(default_factory=dict)  # of the same spans, in the lower levels
    nodes: list[Node] = field(default_factory=list)  # of the leading spans that are in the index
    slots: int = 0  # how many leading tokens have a slot in every attention group; 0 unless it is running
    resumed: int = 0  # after how many spans it started
    matched: int = 0  # how many leading spans had KV when it started, with or without the state to resume
    reused: int = 0  # how many leading spans an earlier request also had, which protects them from eviction
    passing_states: dict[int, Entry] = field(default_factory=dict)  # cached until later ones replace them
    groups: list[Held] = field(init=False)

    def __post_init__(self) -> None:
        self.groups = [*self.attention, self.state] if self.state else [*self.attention]

    @property
    def reusable(self) -> int:
        """How many full spans a hit may cover. The last token must be computed, for its logits."""
        return (len(self.tokens) - 1) // self.span_size

    @property
    def last_node(self) -> Node | bytes:
        return self.nodes[-1] if self.nodes else self.scope

    def latest_checkpoints(self) -> set[int]:
        """Those at and near the end of what is published. They move on as the sequence grows."""
        return reply_checkpoints(max(self.checkpoints, default=0), len(self.nodes), self.span_size)

    def span_tokens(self, span: int, end: int | None = None) -> bytes:
        """The tokens of a span, as bytes. Those from position `end` on are left out."""
        start, stop = span * self.span_size, (span + 1) * self.span_size
        return self.tokens[start : stop if end is None else min(stop, end)].tobytes()

    def first_group_pages(self) -> "array[int]":
        """A copy, with page 0 for each span that has left the window."""
        group = self.attention[0]
        return array("i", bytes(4 * group.first)) + group.pages if group.first else group.pages[:]

    def plan_other_groups(self, start: int, stop: int, decode_follows: bool = False) -> GroupPages | None:
        """The pages of a chunk over these positions. It also keeps a state at its last span's end."""
        if len(self.groups) == 1:
            return None
        update = None
        if self.state:
            ends = range(start // self.span_size + 1, stop // self.span_size + 1)
            spans = [*sorted(self.checkpoints.intersection(ends), reverse=True), *ends[-1:]]
            update = self.state.plan(start, stop, (span * self.span_size for span in spans), decode_follows)
        return GroupPages(tuple(group.window() for group in self.attention[1:]), update)
