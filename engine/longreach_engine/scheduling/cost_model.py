"""Estimating how long a chunk takes. A token budget will not do, since deeper tokens cost more."""

from bisect import bisect_right
from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from longreach_engine.config import ModelShape
from longreach_engine.plan import Plan
from longreach_engine.scheduling.sequence import Sequence

_MIN_BUDGET_IN_READS = 6  # a step's budget is at least this many times the cost of reading its weights and KV
_FLOPS_PER_STATE_ELEMENT = 12  # six in float32, which runs at about half the rate
_SMOOTHING = 0.3  # of the moving average of `flops_per_second`


@dataclass
class CostModel:
    """Costs are in FLOPs. Reading memory counts as the FLOPs that the device could do in the same time."""

    shape: ModelShape
    flops_per_byte: int
    step_time: float  # the seconds that a step with a prefill aims to take
    max_step_tokens: int
    alignment: int = 1  # long chunks run fastest at multiples of this many tokens
    min_step_tokens: int = 0  # the budget covers this many tokens at any depth
    shares_prefix_reads: bool = True  # whether decodes with a common prefix read it once between them
    flops_per_second: float = 0.0  # measured; unknown at the first step, which gets the minimum budget

    def chunk_cost(self, start: int, count: int) -> float:
        """Of `count` tokens from position `start`, without the step's one read of the weights."""
        shape, depth = self.shape, start + count / 2
        flops_per_token = 2 * shape.active_params + _FLOPS_PER_STATE_ELEMENT * self._state_size
        elements_read = 4 * self._state_size  # a float32 is read and written
        for (window, kv_heads, head_size), layers in self._attention_layers.items():
            key_elements = layers * min(depth, window) * head_size
            flops_per_token += 4 * shape.heads * key_elements
            elements_read += 2 * kv_heads * key_elements
        return count * flops_per_token + self._read_cost(elements_read)

    def decode_step_cost(self, depths: list[int]) -> float:
        """Of a whole step that has only decodes, at these positions."""
        weights = self._read_cost(self.shape.params_read(len(depths)))
        return weights + sum(self.chunk_cost(depth, 1) for depth in depths)

    def draft_token_cost(self, depth: int) -> float:
        """What one draft token adds to a decode: its layers, the experts that it reads, and its logits."""
        layers = self.chunk_cost(depth, 1)
        if self.shares_prefix_reads:
            layers = self.chunk_cost(depth, 2) - layers
        experts = self._read_cost(self.shape.params_read(2) - self.shape.params_read(1))
        return layers + experts + 2 * self.shape.vocab_size * self.shape.hidden_size

    def seconds(self, start: int, count: int) -> float:
        return self.chunk_cost(start, count) / self.flops_per_second if self.flops_per_second else 0.0

    def step_budget(self, max_depth: int) -> float:
        """A large model on a slow device overruns `step_time`, since a shorter step would be memory-bound."""
        one_read = self._read_cost(self.shape.num_params + self._kv_elements(max_depth))
        smallest_chunk = self.chunk_cost(max_depth + 1, self.min_step_tokens)
        return max(self.flops_per_second * self.step_time, _MIN_BUDGET_IN_READS * one_read, smallest_chunk)

    def tokens_within(self, sequence: Sequence, budget: float, max_tokens: int) -> int:
        """How many of a sequence's next tokens fit a budget. A chunk that leaves some behind is aligned."""
        counts = range(1, min(sequence.uncomputed, max_tokens) + 1)
        fits = bisect_right(counts, budget, key=lambda count: self.chunk_cost(sequence.computed, count))
        return fits - fits % self.alignment if self.alignment < fits < sequence.uncomputed else fits

    def observe(self, plan: Plan, seconds: float) -> None:
        """Update the measured speed, unless the step was so small that it was memory-bound."""
        cost = sum(self.chunk_cost(chunk.start, len(chunk.tokens)) for chunk in plan)
        if cost >= 2 * self._read_cost(self.shape.num_params):
            weight = _SMOOTHING if self.flops_per_second else 1
            self.flops_per_second += weight * (cost / seconds - self.flops_per_second)

    def _kv_elements(self, depth: int) -> int:
        kinds = self._attention_layers.items()
        return sum(2 * layers * min(depth, window) * heads * size for (window, heads, size), layers in kinds)

    @cached_property
    def _attention_layers(self) -> Counter[tuple[int, int, int]]:
        """How many have each sliding window, number of KV heads and head size."""
        shape = self.shape
        return Counter(
            (kind.sliding_window, kind.kv_heads or shape.kv_heads, kind.head_size or shape.head_size)
            for kind in map(shape.kind, range(shape.layers))
            if kind.mixer == "attention"
        )

    @cached_property
    def _state_size(self) -> float:
        """The elements of one sequence's recurrent state."""
        recurrent, layers = self.shape.recurrent, sum(kind.mixer == "recurrent" for kind in self.shape.kinds)
        return layers * recurrent.heads * recurrent.head_state if recurrent else 0

    def _read_cost(self, elements: float) -> float:
        """At two bytes an element."""
        return 2 * elements * self.flops_per_byte
