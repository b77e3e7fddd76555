"""How quantized weights and their activations lie in memory. It is the same on every instruction set.

A *block* is BLOCK consecutive inputs. A *step* is the inputs that one 32-bit lane holds once decoded: four
integers, or two bfloat16 values. A *panel* is PANEL_WIDTH output channels, stored as one forward stream:

    panel    [record]
    record   [level][group][PANEL_WIDTH], then [block]     as many blocks as the largest group spans
    block    [plane][stored row][PANEL_WIDTH][4 bytes]

A code's bits are split over planes, lowest first: 6 bits are a plane of 4 and one of 2. Each byte of a plane
of 4 bits holds two consecutive steps, so a shift and a mask decode a whole vector. FP8 has one plane, whose
stored rows are [vector][first or second of the pair][16 channels].

A block of activations takes ACTIVATION_BYTES, as it would in bfloat16, which is what FP8 weights get:

    int8 [BLOCK]; float32 scale; int32 [7] negated sums; 4 unused bytes; float32 [7] sums

The sums are of the rounded values in each group of 64, 32 and 16, for zero points and offsets.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate

import torch

from longreach_engine.kernels.cpu.gemm import PANEL_WIDTH

BLOCK = 64
MIN_GROUP, MAX_GROUP = 16, 256  # of inputs that share a scale. A larger group repeats its scale.
ROW_BYTES = 4 * PANEL_WIDTH  # of a stored row

MAX_ACTIVATION = 127
ACTIVATION_BYTES = 2 * BLOCK
SCALE_WORD, NEGATED_SUMS_WORD, FLOAT_SUMS_WORD = 16, 16, 24  # the sums are at these plus `sum_index`

PLANES = {1: (1,), 2: (2,), 3: (2, 1), 4: (4,), 5: (4, 1), 6: (4, 2), 8: (8,), 16: (16,)}  # by bits
LEVEL_DTYPES = torch.float32, torch.float16, torch.bfloat16, torch.uint8, torch.int8, torch.float8_e4m3fn


def sum_index(group: int, position: int) -> int:
    """From 1 to 7: which sum is of the `group` inputs from `position` in a block."""
    return (BLOCK + position) // group


@dataclass(frozen=True)
class Level:
    """One factor of the scales or of the offsets."""

    dtype: torch.dtype
    group: int  # a power of two


@dataclass(frozen=True)
class PanelFormat:
    """weight = (lookup[code] - zero_point) * the scales' product + the offsets' product"""

    bits: int
    floating: bool  # whether codes are FP8, or bfloat16 once widened, and not unsigned integers
    lookup: tuple[int, ...]  # empty if a code stands for itself
    largest: int  # of the unsigned integers
    zero_point: int
    scales: tuple[Level, ...]
    offsets: tuple[Level, ...]

    @property
    def step_inputs(self) -> int:
        return 2 if self.floating else 4

    @property
    def scale_group(self) -> int:
        """The inputs whose products are summed before they are scaled."""
        return min([BLOCK, *(level.group for level in self.scales)])

    @property
    def offset_group(self) -> int:
        return min([BLOCK, *(level.group for level in self.offsets)])

    @property
    def levels(self) -> tuple[Level, ...]:
        return self.scales + self.offsets

    @cached_property
    def record_inputs(self) -> int:
        return max([BLOCK, *(level.group for level in self.levels)])

    @cached_property
    def level_starts(self) -> list[int]:
        """In bytes from a record's start. One more entry is where its blocks start."""
        sizes = (self.record_inputs // each.group * each.dtype.itemsize * PANEL_WIDTH for each in self.levels)
        return [0, *accumulate(sizes)]

    @property
    def block_bytes(self) -> int:
        return BLOCK * PANEL_WIDTH * self.bits // 8

    @property
    def record_bytes(self) -> int:
        return self.level_starts[-1] + self.record_inputs // BLOCK * self.block_bytes

    def unpacked(self) -> "PanelFormat":
        """The same values with nothing left to decode. A prefill unpacks them once, for many rows."""

        def merged(levels: tuple[Level, ...], group: int) -> tuple[Level, ...]:
            return (Level(torch.float32, group),) if levels else ()

        return replace(
            self,
            bits=16 if self.floating else 8,
            lookup=(),
            scales=merged(self.scales, self.scale_group),
            offsets=merged(self.offsets, self.offset_group),
        )
