"""Chunked prefill: sharing a step's budget among the running sequences."""

from collections import defaultdict

from longreach_engine.plan import MAX_SCORED_ROWS
from longreach_engine.scheduling.cost_model import CostModel
from longreach_engine.scheduling.sequence import Sequence

_ROUND_ROBIN_SHARE = 0.25  # of the prefill budget, for whichever prefill has waited longest for its turn


def allot_tokens(running: list[Sequence], cost_model: CostModel, step: int) -> dict[Sequence, int]:
    """How many tokens each sequence runs in this step. Decodes go first, then the shortest prefills."""
    counts = {sequence: 1 for sequence in running if sequence.uncomputed == 1}
    prefills = [sequence for sequence in running if sequence.uncomputed > 1]
    if not prefills:
        return counts

    def cost(sequence: Sequence, count: int) -> float:
        return cost_model.chunk_cost(sequence.computed, count) if count else 0

    prefills = _shortest_first(prefills, cost_model)
    step_budget = cost_model.step_budget(max(sequence.computed for sequence in prefills))
    # However many sequences decode, prefills keep half of the budget.
    budget = max(step_budget - sum(cost(sequence, 1) for sequence in counts), step_budget / 2)
    tokens_left = max(cost_model.max_step_tokens - len(counts), 1)

    # Prefills take turns at a fixed share, so that a stream of short ones cannot starve a long one.
    due = _take_turn(prefills, step)
    share = cost_model.tokens_within(due, budget * _ROUND_ROBIN_SHARE, int(tokens_left * _ROUND_ROBIN_SHARE))
    counts[due] = max(share, 1)
    budget -= cost(due, counts[due])
    tokens_left -= counts[due]

    any_finishes = False
    for sequence in prefills:
        given = counts.get(sequence, 0)  # its round-robin share, which the larger chunk replaces
        own_budget, own_tokens = budget + cost(sequence, given), tokens_left + given
        count = cost_model.tokens_within(sequence, own_budget, own_tokens)
        finishes = count == sequence.uncomputed
        if any_finishes and not finishes:
            break  # a longer step would only delay the first token of the prefill that finishes
        if count > given:
            counts[sequence] = count
            budget, tokens_left = own_budget - cost(sequence, count), own_tokens - count
        if not finishes:
            break
        any_finishes = True
    return _limit_scored_rows(counts)


def _shortest_first(prefills: list[Sequence], cost_model: CostModel) -> list[Sequence]:
    """A prefill is as long as its own work and that of its tenant's prefills before it."""
    costs = {sequence: cost_model.chunk_cost(sequence.computed, sequence.uncomputed) for sequence in prefills}
    totals: dict[str, float] = defaultdict(float)
    keys = {}
    for sequence in sorted(prefills, key=lambda sequence: (sequence.priority_key.priority, costs[sequence])):
        totals[sequence.tenant] += costs[sequence]
        keys[sequence] = sequence.public_priority, totals[sequence.tenant]
    return sorted(prefills, key=keys.__getitem__)


def _take_turn(prefills: list[Sequence], step: int) -> Sequence:
    """Round robin over the tenants, and over each one's prefills."""
    tenants = sorted({sequence.tenant for sequence in prefills})
    own = (sequence for sequence in prefills if sequence.tenant == tenants[step % len(tenants)])
    due = min(own, key=lambda sequence: (sequence.last_turn, sequence.priority_key))
    due.last_turn = step
    return due


def _limit_scored_rows(counts: dict[Sequence, int]) -> dict[Sequence, int]:
    rows_left = MAX_SCORED_ROWS
    for sequence in counts:
        if sequence.needs_prompt_logprobs:
            counts[sequence] = min(counts[sequence], rows_left)
            rows_left -= counts[sequence]
    return {sequence: count for sequence, count in counts.items() if count}
