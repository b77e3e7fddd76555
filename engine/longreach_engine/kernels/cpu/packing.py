"""Packing bfloat16 weights into 12 bits, because decode is bound by memory bandwidth.

Each output channel has a scale: the power of two that puts its largest weight between 1 and 2. Four
exponent bits then reach down to 2**-15. Every weight above that is exact, and the few below are raised to it.

A packed weight keeps its sign (bit 15), and its exponent and mantissa (bits 0 to 10), where bfloat16 has
them. Rows of a GEMM's B are packed in groups of four: three are stored like that, and the fourth is spread
over their spare bits, 11 to 14.
"""

from typing import NamedTuple

import numpy as np
from llvmlite import ir
from numpy.typing import NDArray

from longreach_engine.kernels.cpu.compiler import kernel, routine
from longreach_engine.kernels.cpu.instructions import PAIRS
from longreach_engine.kernels.cpu.memory import BFloats, Floats, Ints
from longreach_engine.kernels.cpu.parallel import parallel_for

WEIGHT_SIZE = 12 / 8  # bytes
GROUP_ROWS, STORED_ROWS = 4, 3

# bfloat16's fields
_SIGN, _MAGNITUDE, _EXPONENT = 0x8000, 0x7FFF, 0x7F80
_MANTISSA_BITS, _EXPONENT_BIAS = 7, 127

_MAX_PACKED_EXPONENT = 15
_PACKED_BITS = _SIGN | 0x07FF
_IMPLIED_BITS = (_EXPONENT_BIAS - _MAX_PACKED_EXPONENT) << _MANTISSA_BITS  # the exponent's upper four


class _BitField(NamedTuple):
    """Some of a weight's bits, and where they are stored."""

    mask: int
    stored_row: int
    left_shift: int


_FOURTH_ROW = (
    _BitField(0x000F, 0, 11),
    _BitField(0x00F0, 1, 7),
    _BitField(0x0700, 2, 3),
    _BitField(_SIGN, 2, -1),
)


def _in_both_halves(bits: int) -> ir.Value:
    return PAIRS(int(np.uint32(bits << 16 | bits).view(np.int32)))


def unpack_row(builder: ir.IRBuilder, stored: list[ir.Value], row: int) -> ir.Value:
    """Emit the bfloat16 pairs of one of a group's four rows, given a vector from each stored row."""
    pairs = _in_both_halves(_IMPLIED_BITS)
    for field in [_BitField(_PACKED_BITS, row, 0)] if row < STORED_ROWS else _FOURTH_ROW:
        shift_back = builder.lshr if field.left_shift >= 0 else builder.shl
        in_place = shift_back(stored[field.stored_row], PAIRS(abs(field.left_shift)))
        pairs = builder.or_(pairs, builder.and_(in_place, _in_both_halves(field.mask)))
    return pairs


@routine
def _choose_scales(panel: BFloats, scales: Floats, floors: Ints) -> None:
    """Set each output's scale. `floors`, which starts as zeros, gets the bits of its least exact weight."""
    rows, width = panel.shape
    for row in range(rows):
        for column in range(width):
            floors[column] = max(floors[column], panel[row, column] & _EXPONENT)
    for output in range(width // 2):
        exponent = max(floors[2 * output], floors[2 * output + 1]) >> _MANTISSA_BITS
        scales[output] = 2.0 ** (exponent - _EXPONENT_BIAS) if exponent else 0
        floors[2 * output] = floors[2 * output + 1] = (exponent - _MAX_PACKED_EXPONENT) << _MANTISSA_BITS


@routine
def _pack_group(group: BFloats, floors: Ints, codes: NDArray[np.uint16], stored: NDArray[np.uint16]) -> None:
    """Pack four rows into three. `codes` is workspace of the group's shape."""
    width = len(floors)
    for row in range(GROUP_ROWS):
        for column in range(width):
            bits = group[row, column]
            codes[row, column] = max((bits & _MAGNITUDE) - floors[column], 0) | (bits & _SIGN)
    for mask, stored_row, left_shift in _FOURTH_ROW:
        for column in range(width):
            # Shifting one place further and back allows for a left shift of -1.
            codes[stored_row, column] |= (codes[GROUP_ROWS - 1, column] & mask) << (left_shift + 1) >> 1
    for row in range(STORED_ROWS):
        for column in range(width):
            stored[row, column] = codes[row, column]


@routine
def _pack_panel(
    weights: BFloats, packed: NDArray[np.uint16], scales: Floats, floors: Ints, codes: BFloats, panel: int
) -> None:
    source, target = weights[panel], packed[panel]
    _choose_scales(source, scales[panel], floors[panel])
    for group in range(len(source) // GROUP_ROWS):
        _pack_group(source[group * GROUP_ROWS :], floors[panel], codes[panel], target[group * STORED_ROWS :])


@kernel
def pack_weights(weights: BFloats, packed: NDArray[np.uint16], scales: Floats) -> None:
    """weights: [panels, k, outputs * 2]; packed: [panels, k * 3/4, outputs * 2]; scales: [panels, outputs]"""
    panels, _, width = weights.shape
    floors, codes = np.zeros((panels, width), np.int32), np.empty((panels, GROUP_ROWS, width), np.uint16)
    parallel_for(panels, _pack_panel, (weights, packed, scales, floors, codes))
