"""The tensors that make up one quantized matrix, and the steps that every reader takes with them."""

import math
from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from longreach_engine.errors import StartupError
from longreach_engine.kernels.quantized_weight import CodeType, GroupValues, QuantizedWeight
from longreach_engine.model.checkpoint.integrity import check_tensor
from longreach_engine.model.checkpoint.tensor_files import FileTensor
from longreach_engine.model.config import QuantizationScheme


@dataclass(frozen=True)
class Parts:
    """A tensor that disagrees with the others, or with the config, is an error that names it."""

    name: str  # of the matrix
    tensors: dict[str, FileTensor]  # by their role, such as "scale"
    scheme: QuantizationScheme
    expert: int | None = None  # if the tensors hold all of a layer's experts, along their first axis

    def __contains__(self, role: str) -> bool:
        return role in self.tensors

    def __getitem__(self, role: str) -> FileTensor:
        if role not in self.tensors:
            raise self.lacks(role)
        return self.tensors[role]

    def shape(self, role: str, dimensions: int = 2) -> tuple[int, ...]:
        shape = self[role].shape[self._is_stacked(role) :]
        if len(shape) != dimensions or not all(shape):
            raise self.mismatch(role)
        return shape

    def read(self, role: str, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """It must have the shape and the type, where they are given."""
        stored = self[role]
        tensor = stored.read()[self.expert] if self._is_stacked(role) else stored.read()
        if (shape and tensor.shape != shape) or dtype not in (None, tensor.dtype):
            raise self.mismatch(role)
        check_tensor(stored.name, tensor, stored.path)
        return tensor

    def lacks(self, role: str) -> StartupError:
        return StartupError(f"The checkpoint lacks the {role} of {self.name}. Download or copy it again.")

    def mismatch(self, role: str) -> StartupError:
        stored = self[role]
        return StartupError(
            f"The tensor {stored.name} in {stored.path} is {stored.dtype} of shape {stored.shape}, "
            f"which does not fit its matrix or the quantization_config for {self.scheme.method}."
        )

    def group_size(self, role: str, length: int, groups: int) -> int:
        """The size at which `length` values make that many groups, of which the last may be short."""
        if groups == 1:
            return length
        for size in (1, *sorted(self.scheme.group_sizes)):
            if math.ceil(length / size) == groups:
                return size
        raise self.mismatch(role)

    def group_ids(self, role: str, inputs: int, groups: int) -> Tensor:
        """Each input's group, of the `groups` that the tensor in `role` has."""
        ids = self.read("g_idx", inputs).long() if "g_idx" in self else None
        # Some writers never fill it in, and leave -1 or, without act-order, 0.
        if ids is None or ids.max() < 0 or not (ids.any() or self.scheme.act_order):
            return torch.arange(inputs) // self.group_size(role, inputs, groups)
        if ids.unique().tolist() != list(range(groups)) or (_is_scattered(ids) and not self.scheme.act_order):
            raise self.mismatch("g_idx")
        return ids

    def _is_stacked(self, role: str) -> bool:
        return self.expert is not None and bool(self[role].shape)


def _is_scattered(group_ids: Tensor) -> bool:
    """GPTQ's act-order scatters each group over the inputs."""
    return bool((group_ids.diff() < 0).any())


def unpack_bits(packed: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` values of each row, which is a stream of bits with the lowest first."""
    data = packed.contiguous().flatten().view(torch.uint8).view(len(packed), -1)
    if 8 % bits == 0:
        fields = [data >> shift & 2**bits - 1 for shift in range(0, 8, bits)]
    else:  # eight values fill `bits` bytes, and each lies within two of them
        runs = functional.pad(data, (0, -data.shape[1] % bits)).unflatten(1, (-1, bits))
        fields = []
        for byte, shift in (divmod(index * bits, 8) for index in range(8)):
            spill = runs[..., byte + 1] << 8 - shift if shift + bits > 8 else 0
            fields.append((runs[..., byte] >> shift | spill) & 2**bits - 1)
    return torch.stack(fields, 2).flatten(1)[:, :count]


def words_for(count: int, bits: int) -> int:
    return math.ceil(count * bits / 32)


def integer_type(bits: int) -> CodeType:
    return CodeType.integers(bits, 2 ** (bits - 1))


def centered(codes: Tensor, bits: int) -> Tensor:
    """The values of codes of `integer_type(bits)`, in int8."""
    return (codes - (1 << bits - 1)).view(torch.int8)


def assemble(
    codes: Tensor,
    code_type: CodeType,
    group_ids: Tensor,
    scales: Collection[Tensor],
    zero_points: Tensor | None = None,
) -> QuantizedWeight:
    """weight = (table[code] - zero point) * the product of the scales

    Each of those is [outputs, groups], or [outputs, 1]. Zero points are int8, and only for a single scale.
    """
    order = None
    if _is_scattered(group_ids):
        group_ids, order = group_ids.sort(stable=True)
        codes = codes[:, order]
    # A short group makes the others split, since a `QuantizedWeight`'s are equal.
    size = math.gcd(*group_ids.unique_consecutive(return_counts=True)[1].tolist())

    def spread(level: Tensor) -> Tensor:
        return level if level.shape[1] == 1 else level[:, group_ids[::size]]

    levels, offsets = tuple(map(spread, scales)), None
    if zero_points is not None and zero_points.any():
        offsets = GroupValues((spread(zero_points), -levels[0]))
    return QuantizedWeight(codes, code_type, GroupValues(levels), offsets, order)
