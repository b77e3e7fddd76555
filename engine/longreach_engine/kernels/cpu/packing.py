"""bfloat16 weights in 12 bits, since decoding takes as long as reading them does.

Each output has a scale, a power of two that puts its largest weight between 1 and 2. Four bits of exponent
then reach down to 2**-15, and every weight above that is exact. The few below it are raised to it.

A weight keeps its sign and its low 11 bits where bfloat16 has them. Of four rows of pairs, three are
stored so, and the fourth lies in their spare bits.
"""

import numpy as np
from llvmlite import ir
from numba import prange
from numpy.typing import NDArray

from longreach_engine.kernels.cpu.compiler import kernel
from longreach_engine.kernels.cpu.instructions import PAIRS
from longreach_engine.kernels.cpu.memory import BFloats, Floats

WEIGHT_SIZE = 12 / 8  # bytes

_OWN, _EXPONENT = 0x87FF, 0x3800
# The fourth row's pieces: the row that holds each, how far left it has been shifted, and its bits.
_PIECES = (0, 11, 0x000F), (1, 7, 0x00F0), (2, 3, 0x0700), (2, -1, 0x8000)


def _both(bits: int) -> ir.Value:
    return PAIRS(int(np.uint32(bits * 0x10001).view(np.int32)))


def unpack(builder: ir.IRBuilder, stored: list[ir.Value], row: int) -> ir.Value:
    """One of the four rows of pairs that three vectors hold."""
    pairs = _both(_EXPONENT)
    for holder, shift, bits in _PIECES if row == 3 else [(row, 0, _OWN)]:
        moved = (builder.lshr if shift >= 0 else builder.shl)(stored[holder], PAIRS(abs(shift)))
        pairs = builder.or_(pairs, builder.and_(moved, _both(bits)))
    return pairs


@kernel
def pack(weights: BFloats, packed: NDArray[np.uint16], scales: Floats) -> None:
    """weights: [panels, pairs, outputs * 2]; packed has 3/4 of the pairs; scales: [panels, outputs]."""
    panels, pairs, width = weights.shape
    for panel in prange(panels):
        source, target = weights[panel], packed[panel]
        floors, codes = np.zeros(width, np.int32), np.empty((4, width), np.uint16)
        for pair in range(pairs):
            for at in range(width):
                floors[at] = max(floors[at], source[pair, at] & 0x7F80)
        for at in range(0, width, 2):
            exponent = max(floors[at], floors[at + 1]) >> 7
            scales[panel, at // 2] = 2.0 ** (exponent - 127) if exponent else 0
            floors[at] = floors[at + 1] = (exponent - 15) << 7
        for group in range(pairs // 4):
            for row in range(4):
                for at in range(width):
                    bits = source[4 * group + row, at]
                    codes[row, at] = max((bits & 0x7FFF) - floors[at], 0) | (bits & 0x8000)
            for holder, shift, mask in _PIECES:
                for at in range(width):
                    codes[holder, at] |= (codes[3, at] & mask) << (shift + 1) >> 1
            for row in range(3):
                for at in range(width):
                    target[3 * group + row, at] = codes[row, at]
