"""Routing rows to experts, and grouping them by expert. `kernels/moe.py` has the same rule in torch.

An *assignment* is one of a row's experts: its top k, and then the shared ones.
"""

import math
from typing import NamedTuple

from longreach_engine.kernels.cpu.compiler import routine
from longreach_engine.kernels.cpu.instructions import LANES
from longreach_engine.kernels.cpu.memory import Floats, Ints
from longreach_engine.kernels.cpu.vectors import address, exp2, load, splat, store
from longreach_engine.kernels.interface import MIN_SCORE_SUM

_LOG2_E = math.log2(math.e)


class RoutingRule(NamedTuple):
    """As in `MoEConfig` and `RouterWeights`."""

    top_k: int
    num_shared: int
    sigmoid: bool
    renormalize: bool
    shared_gate: bool
    selection_bias: Floats  # [routed experts], as the next is
    expert_scales: Floats


class Assignments(NamedTuple):
    experts: Ints  # [rows, top k + shared], as the next is
    weights: Floats
    sorted_rows: Ints  # [assignments] by expert and then by row, as the next is
    sorted_weights: Floats
    expert_starts: Ints  # [all experts + 1] where each expert's assignments begin in those two


@routine
def _score(logits: Floats, routed: int, sigmoid: bool) -> None:
    """Turn logits, which are padded to whole vectors, into scores."""
    row = address(logits)
    if sigmoid:
        for i in range(0, routed, LANES):
            store(row + i, splat(1.0) / (exp2(load(row + i) * -_LOG2_E) + 1.0))
        return
    largest, total = logits[0], 0.0
    for expert in range(routed):
        largest = max(largest, logits[expert])
    for i in range(0, routed, LANES):
        store(row + i, exp2((load(row + i) - largest) * _LOG2_E))
    for expert in range(routed):
        total += logits[expert]
    for i in range(0, routed, LANES):
        store(row + i, load(row + i) / total)


@routine
def _choose(rule: RoutingRule, scores: Floats, experts: Ints, keys: Floats) -> None:
    """An insertion sort of the best. The first k get in unopposed, so the ids are valid even among NaNs."""
    last = rule.top_k - 1
    for expert in range(len(rule.selection_bias)):
        key = scores[expert] + rule.selection_bias[expert]
        if expert <= last or key > keys[last]:
            place = min(expert, last)
            while place > 0 and key > keys[place - 1]:
                experts[place], keys[place] = experts[place - 1], keys[place - 1]
                place -= 1
            experts[place], keys[place] = expert, key


@routine
def route_row(rule: RoutingRule, logits: Floats, experts: Ints, weights: Floats) -> None:
    """Write one row's assignments. It overwrites the logits."""
    routed = len(rule.expert_scales)
    for shared in range(rule.num_shared):
        experts[rule.top_k + shared] = routed + shared
        weights[rule.top_k + shared] = 1 / (1 + math.exp(-logits[routed])) if rule.shared_gate else 1
    _score(logits, routed, rule.sigmoid)
    _choose(rule, logits, experts, weights)
    total = 0.0
    for choice in range(rule.top_k):
        total += logits[experts[choice]]
    divisor = max(total, MIN_SCORE_SUM) if rule.renormalize else 1.0
    for choice in range(rule.top_k):
        weights[choice] = logits[experts[choice]] / divisor * rule.expert_scales[experts[choice]]


@routine
def sort_by_expert(assignments: Assignments) -> None:
    """A counting sort. Each expert's cursor begins at the end of its range, and moves back to the start."""
    experts, cursors = assignments.experts, assignments.expert_starts
    rows, choices = experts.shape
    for expert in range(len(cursors)):
        cursors[expert] = 0
    for row in range(rows):
        for choice in range(choices):
            cursors[experts[row, choice]] += 1
    for expert in range(1, len(cursors)):
        cursors[expert] += cursors[expert - 1]
    for row in range(rows - 1, -1, -1):
        for choice in range(choices):
            cursors[experts[row, choice]] -= 1
            place = cursors[experts[row, choice]]
            assignments.sorted_rows[place] = row
            assignments.sorted_weights[place] = assignments.weights[row, choice]
