"""The one type of a quantized matrix, whatever file it came from.

    weight[output, input] = table[codes[output, input]] * scales[output, input] + offsets[output, input]

Codes take a byte each here, so a value of this type lives only from a reader to a backend, which packs it.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

type Rows = Tensor | slice


@dataclass(frozen=True)
class CodeType:
    """What each code stands for."""

    name: str
    table: tuple[float, ...]

    @property
    def bits(self) -> int:
        return (len(self.table) - 1).bit_length()

    @staticmethod
    def integers(bits: int, zero_point: int) -> "CodeType":
        return CodeType(f"uint{bits}-{zero_point}", tuple(code - zero_point for code in range(2**bits)))


INT4, INT8 = CodeType.integers(4, 8), CodeType.integers(8, 128)
FP4 = CodeType("e2m1", tuple(sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)))
FP8 = CodeType("e4m3", tuple(torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().tolist()))


@dataclass(frozen=True)
class GroupValues:
    """A scale or an offset for each group of consecutive inputs: the product of one or two levels.

    Each level is [outputs, groups] with equal groups of its own, in the narrowest type that is exact.
    """

    levels: tuple[Tensor, ...]  # the one with the most groups first

    @property
    def groups(self) -> int:
        return self.levels[0].shape[1]

    def values(self) -> Tensor:
        """[outputs, groups] in float32."""
        finest, *others = (level.float() for level in self.levels)
        for level in others:
            finest = finest * level.repeat_interleave(self.groups // level.shape[1], dim=1)
        return finest

    def apply(self, in_place: Callable[[Tensor, Tensor], Tensor], weight: Tensor) -> None:
        """Multiply or add each value into its group of `weight`."""
        in_place(weight.unflatten(1, (self.groups, -1)), self.values()[..., None])

    def select(self, outputs: Rows) -> "GroupValues":
        return GroupValues(tuple(level[outputs] for level in self.levels))

    def select_inputs(self, start: int, stop: int, inputs: int) -> "GroupValues":
        """A group that an edge would cut is first split into smaller ones."""

        def cut(level: Tensor) -> Tensor:
            size = inputs // level.shape[1]
            if size == inputs:
                return level
            smaller = math.gcd(size, start, stop)
            return level[:, torch.arange(start, stop, smaller) // size]

        return GroupValues(tuple(map(cut, self.levels)))


@dataclass(frozen=True)
class QuantizedWeight:
    codes: Tensor  # [outputs, inputs] of uint8
    code_type: CodeType
    scales: GroupValues
    offsets: GroupValues | None = None
    # The input that each column multiplies, under GPTQ's act-order. A backend never gets one.
    input_order: Tensor | None = None

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    @property
    def is_by_channel(self) -> bool:
        """Whether each output has one scale and no offset."""
        return self.scales.groups == 1 and self.offsets is None

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, index: Rows | tuple[Rows, slice]) -> "QuantizedWeight":
        """Some outputs, and perhaps a range of the inputs, as of a tensor."""
        outputs, inputs = index if isinstance(index, tuple) else (index, slice(None))
        start, stop, _ = inputs.indices(width := self.shape[1])
        assert self.input_order is None or stop - start == width

        def part(values: GroupValues) -> GroupValues:
            own = values.select(outputs)
            return own if stop - start == width else own.select_inputs(start, stop, width)

        codes = self.codes[outputs][:, start:stop]
        return replace(
            self, codes=codes, scales=part(self.scales), offsets=self.offsets and part(self.offsets)
        )

    @property
    def format(self) -> tuple[object, ...]:
        """Weights of one format can be stacked. One layer's projections often differ in it."""
        parts = (each.levels if each else () for each in (self.scales, self.offsets))
        return self.code_type, *(tuple((level.dtype, level.shape[1]) for level in part) for part in parts)

    @staticmethod
    def stack(parts: "list[QuantizedWeight]") -> "QuantizedWeight":
        """The outputs of the parts, in order."""
        assert all(part.format == parts[0].format for part in parts)

        def join(values: list[GroupValues]) -> GroupValues:
            return GroupValues(tuple(map(torch.cat, zip(*(each.levels for each in values), strict=True))))

        offsets = [part.offsets for part in parts if part.offsets]
        return replace(
            parts[0],
            codes=torch.cat([part.codes for part in parts]),
            scales=join([part.scales for part in parts]),
            offsets=join(offsets) if offsets else None,
        )

    def copy_to(self, device: torch.device) -> "QuantizedWeight":
        """A copy that shares no memory with a checkpoint's file."""

        def copy(tensor: Tensor) -> Tensor:
            return tensor.to(device, copy=True, memory_format=torch.contiguous_format)

        def copy_levels(values: GroupValues) -> GroupValues:
            return GroupValues(tuple(map(copy, values.levels)))

        offsets = self.offsets and copy_levels(self.offsets)
        return replace(self, codes=copy(self.codes), scales=copy_levels(self.scales), offsets=offsets)

    def tensors(self) -> list[Tensor]:
        order = [] if self.input_order is None else [self.input_order]
        return [self.codes, *self.scales.levels, *(self.offsets.levels if self.offsets else ()), *order]

    def dequantize(self) -> Tensor:
        """In float32."""
        table = torch.tensor(self.code_type.table, dtype=torch.float32, device=self.codes.device)
        weight = table[self.codes.int()]
        self.scales.apply(Tensor.mul_, weight)
        if self.offsets:
            self.offsets.apply(Tensor.add_, weight)
        return weight if self.input_order is None else weight[:, self.input_order.argsort()]


type Matrix = Tensor | QuantizedWeight  # [outputs, inputs]


def select_inputs(matrix: Matrix, inputs: slice) -> Matrix:
    """Under act-order a range of the inputs has ragged groups, so it is widened."""
    if inputs.indices(width := matrix.shape[1]) == (0, width, 1):
        return matrix
    is_reordered = isinstance(matrix, QuantizedWeight) and matrix.input_order is not None
    return (as_floats(matrix) if is_reordered else matrix)[:, inputs]


def as_floats(matrix: Matrix) -> Tensor:
    return matrix.dequantize() if isinstance(matrix, QuantizedWeight) else matrix
