"""Packing a `QuantizedWeight` at load time, into the layout that `layout.py` states."""

import math
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from longreach_engine.kernels.cpu.compiler import kernel, routine, target_machine
from longreach_engine.kernels.cpu.gemm import PANEL_WIDTH
from longreach_engine.kernels.cpu.instructions import LANES
from longreach_engine.kernels.cpu.parallel import parallel_for
from longreach_engine.kernels.cpu.quantized.instructions import InstructionSet
from longreach_engine.kernels.cpu.quantized.layout import (
    BLOCK,
    LEVEL_DTYPES,
    MAX_GROUP,
    MIN_GROUP,
    PLANES,
    Level,
    PanelFormat,
)
from longreach_engine.kernels.cpu.quantized.native import function_address
from longreach_engine.kernels.cpu.quantized.product import product_module
from longreach_engine.kernels.cpu.quantized.reader import FP8_UNIT
from longreach_engine.kernels.cpu.vectors import Pointer, address, stack_array
from longreach_engine.kernels.quantized_weight import (
    FP8,
    INT8,
    CodeType,
    GroupValues,
    Matrix,
    QuantizedWeight,
)

type Bytes = NDArray[np.uint8]
type Words = NDArray[np.uint32]

_LOOKUP_SIZE = 16
_BLOCK_WORDS = BLOCK // 4  # of codes that take a byte each
_BLOCK_TILE = _BLOCK_WORDS * PANEL_WIDTH


@cache
def host_instructions() -> InstructionSet:
    return InstructionSet.of(target_machine())


@cache
def product_address(format_: PanelFormat, instructions: InstructionSet) -> int:
    description = f"product {format_} {instructions}"
    return function_address(description, partial(product_module, format_, instructions))


@dataclass(frozen=True)
class Packable:
    """A weight as the kernels can hold it: its format's value times a scale for each channel."""

    format: PanelFormat
    codes: Tensor
    levels: tuple[Tensor, ...]  # one for each of the format's, perhaps in larger groups
    channel_scales: Tensor

    @staticmethod
    def of(weight: QuantizedWeight) -> "Packable | None":
        """None for a table or a size of group that the kernels cannot take."""
        if not (coding := _coding(weight.code_type)):
            return None
        scales, offsets = weight.scales.levels, weight.offsets.levels if weight.offsets else ()
        channel_scales = torch.full((len(weight),), coding.unit)
        if not offsets:
            channel_scales *= math.prod(level[:, 0].float() for level in scales if level.shape[1] == 1)
            scales = tuple(level for level in scales if level.shape[1] > 1)
        elif coding.unit != 1:
            return None

        def describe(level: Tensor) -> Level:
            dtype = level.dtype if level.dtype in LEVEL_DTYPES else torch.float32
            return Level(dtype, math.gcd(weight.shape[1] // level.shape[1], MAX_GROUP))

        format_ = PanelFormat(
            coding.bits, coding.floating, coding.lookup, coding.largest, coding.zero_point,
            tuple(map(describe, scales)), tuple(map(describe, offsets)),
        )  # fmt: skip
        if any(level.group < MIN_GROUP for level in format_.levels):
            return None
        return Packable(format_, weight.codes, scales + offsets, channel_scales)

    @property
    def padded_inputs(self) -> int:
        return self.codes.shape[1] + -self.codes.shape[1] % BLOCK

    @property
    def panel_bytes(self) -> int:
        return self.padded_inputs // self.format.record_inputs * self.format.record_bytes

    def pack(self, panels: Bytes, first_channel: int, channels: int) -> None:
        """Fill some channels of each panel. `panels` is [panels, bytes], and starts as zeros."""
        format_, inputs = self.format, self.codes.shape[1]
        records = panels.reshape(len(panels), -1, format_.record_bytes)
        for index, (level, values) in enumerate(zip(format_.levels, self.levels, strict=True)):
            if (repeats := inputs // values.shape[1] // level.group) > 1:
                values = values.repeat_interleave(repeats, dim=1)
            start, stop = format_.level_starts[index : index + 2]
            target = (
                torch.from_numpy(records)[:, :, start:stop].view(level.dtype).unflatten(2, (-1, PANEL_WIDTH))
            )
            source = _padded(
                values.to(level.dtype), len(panels) * channels, target.shape[1] * target.shape[2]
            )
            by_panel = source.view(len(panels), channels, *target.shape[1:3])
            target[..., first_channel : first_channel + channels] = by_panel.permute(0, 2, 3, 1)
        codes = _padded(self.codes, len(panels) * channels, self.padded_inputs).numpy()
        if format_.floating:
            blocks = records[:, :, format_.level_starts[-1] :]
            target = torch.from_numpy(blocks).unflatten(2, (-1, PANEL_WIDTH // LANES, 2, LANES))
            pairs = torch.from_numpy(codes).view(len(panels), -1, LANES, *target.shape[1:3], 2)
            vectors = slice(first_channel // LANES, (first_channel + channels) // LANES)
            target[:, :, :, vectors] = pairs.permute(0, 3, 4, 1, 5, 2)
        else:
            first_word = format_.level_starts[-1] // 4 + first_channel
            by_record = codes.view(np.uint32).reshape(len(panels), channels, records.shape[1], -1)
            _pack_codes(by_record, np.array(PLANES[format_.bits]), records.view(np.uint32), first_word)


def packables(matrices: list[Matrix]) -> list[Packable]:
    """All in one format, so that they can share panels. It is empty if they must be held as floats."""

    def alike(weights: list[QuantizedWeight]) -> list[Packable]:
        found = [packable for weight in weights if (packable := Packable.of(weight))]
        return found if len(found) == len(matrices) and len({each.format for each in found}) == 1 else []

    weights = [matrix for matrix in matrices if isinstance(matrix, QuantizedWeight)]
    return alike(weights) or (alike(_widen(weights)) if len(weights) > 1 else [])


def _widen(weights: list[QuantizedWeight]) -> list[QuantizedWeight]:
    """The same values in one format of 8 bits, or nothing if they are not all small integers."""
    codings = [_coding(weight.code_type) for weight in weights]
    groups = math.lcm(
        *(each.groups for weight in weights for each in (weight.scales, weight.offsets) if each)
    )
    has_offsets = any(weight.offsets for weight in weights)

    def merged(values: GroupValues, factor: float) -> GroupValues:
        return GroupValues((values.values().repeat_interleave(groups // values.groups, dim=1) * factor,))

    widened = []
    for weight, coding in zip(weights, codings, strict=True):
        if not coding or coding.floating or coding.largest - coding.zero_point > 127:
            return []
        table = (torch.tensor(weight.code_type.table) / coding.unit + 128).to(torch.uint8)
        offsets = merged(weight.offsets or weight.scales, bool(weight.offsets)) if has_offsets else None
        codes = torch.from_numpy(table.numpy()[weight.codes.numpy()])
        widened.append(QuantizedWeight(codes, INT8, merged(weight.scales, coding.unit), offsets))
    return widened


@dataclass(frozen=True)
class _Coding:
    """A code type's part of a `PanelFormat`, whose values are to be multiplied by `unit`."""

    bits: int
    unit: float = 1.0
    largest: int = 0
    zero_point: int = 0
    lookup: tuple[int, ...] = ()
    floating: bool = False


@cache
def _coding(code_type: CodeType) -> _Coding | None:
    if code_type.name == FP8.name:
        return _Coding(8, float(FP8_UNIT), floating=True)
    bits = min(each for each in PLANES if each >= code_type.bits)
    unit = 1.0 if all(value % 1 == 0 for value in code_type.table) else 0.5
    values = [value / unit for value in code_type.table]
    if any(value % 1 for value in values):
        return None
    least = int(min(values))
    if -128 <= least <= 0 and values == list(range(least, least + len(values))):
        return _Coding(bits, unit, len(values) - 1, -least)
    # It is a power of two, so that a shift multiplies by it.
    zero_point = 1 << (-least - 1).bit_length() if least < 0 else 0
    lookup = [int(value) + zero_point for value in values]
    if len(lookup) > _LOOKUP_SIZE or zero_point > 128 or max(lookup) > 255:
        return None
    return _Coding(bits, unit, max(lookup), zero_point, (*lookup, *[0] * (_LOOKUP_SIZE - len(lookup))))


def _padded(matrix: Tensor, rows: int, columns: int) -> Tensor:
    if matrix.shape == (rows, columns):
        return matrix.contiguous()
    padded = matrix.new_zeros(rows, columns)
    padded[: len(matrix), : matrix.shape[1]] = matrix
    return padded


@routine
def _pack_block(steps: Pointer, channels: int, planes: NDArray[np.int64], row: Pointer) -> None:
    """`steps` is [step][PANEL_WIDTH] words, with a code in each byte. The stored rows start as zeros."""
    low_bits = 0
    for bits in planes:
        mask, shift = np.uint32(((1 << bits) - 1) * 0x01010101), 0
        for step in range(_BLOCK_WORDS):
            source = steps + step * PANEL_WIDTH
            for channel in range(channels):
                row[channel] |= np.uint32(np.uint32(source[channel] >> low_bits) & mask) << shift
            shift += bits
            if shift == 8:
                row, shift = row + PANEL_WIDTH, 0
        low_bits += bits


@routine
def _pack_panel(codes: Words, planes: NDArray[np.int64], records: Words, first_word: int, panel: int) -> None:
    _, channels, record_count, record_steps = codes.shape
    steps = stack_array(_BLOCK_TILE, np.uint32)
    block_rows = 0
    for bits in planes:
        block_rows += bits * _BLOCK_WORDS // 8
    for record in range(record_count):
        for block in range(record_steps // _BLOCK_WORDS):
            for channel in range(channels):
                source = address(codes[panel, channel, record]) + block * _BLOCK_WORDS
                for step in range(_BLOCK_WORDS):
                    steps[step * PANEL_WIDTH + channel] = source[step]
            first_row = address(records[panel, record]) + (first_word + block * block_rows * PANEL_WIDTH)
            _pack_block(steps, channels, planes, first_row)


@kernel
def _pack_codes(codes: Words, planes: NDArray[np.int64], records: Words, first_word: int) -> None:
    """codes: [panels, channels, records, steps]; records: [panels, records, words]"""
    parallel_for(len(codes), _pack_panel, (codes, planes, records, first_word))
