"""Unpacking GGUF's quantized blocks, with their exact values.

A block holds 32 to 256 consecutive inputs of one output. Its codes, and the 4- to 8-bit scales of the K
types, lie in bit planes: a plane's bytes come in runs, and a run holds the lowest bits of as many values
as it has bytes, then the next bits of the next values, and so on.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from typing import Any

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as TensorType
from numpy.typing import NDArray

from longreach_engine.kernels.quantized_weight import FP4, INT4, INT8, CodeType, GroupValues, QuantizedWeight
from longreach_engine.system import host

Bytes = NDArray[np.uint8]
Levels = tuple[NDArray[Any], ...]  # each is [blocks, groups], and the finest is first

_CHUNK_VALUES = 1 << 20  # are unpacked at once, so that the temporaries stay in the CPU's cache
_MAX_THREADS = 4  # more would only wait for the GIL between NumPy's calls
_IQ4 = CodeType("iq4", gguf.quants.IQ4_NL.kvalues)


@dataclass(frozen=True)
class _Plane:
    start: int  # in bytes, within a block
    bits: int  # of each value
    run: int  # in bytes

    def read(self, blocks: Bytes, values: int, shift: int) -> Bytes:
        """[blocks, values], with this plane's bits moved up by `shift`."""
        packed = np.ascontiguousarray(blocks[:, self.start : self.start + values * self.bits // 8])
        if self.bits == self.run == 1:
            return np.unpackbits(packed, axis=1, bitorder="little") * np.uint8(1 << shift)
        # Shifts of wide words and copies of whole runs are several times faster than those of bytes.
        words = packed.reshape(-1).view(np.uint16)
        mask = ((1 << self.bits) - 1 << shift) * 0x0101
        runs = np.empty((packed.size // self.run, 8 // self.bits), f"V{self.run}")
        for field, position in enumerate(range(0, 8, self.bits)):
            moved = words >> position - shift if position >= shift else words << shift - position
            moved &= mask
            runs[:, field] = moved.view(runs.dtype)
        return runs.view(np.uint8).reshape(len(blocks), values)


def _read_planes(blocks: Bytes, values: int, low: _Plane, high: _Plane | None = None) -> Bytes:
    result = low.read(blocks, values, 0)
    if high:
        result |= high.read(blocks, values, low.bits)
    return result


def _half(blocks: Bytes, start: int) -> NDArray[np.float16]:
    return blocks[:, start : start + 2].view(np.float16).copy()


def _signed(values: Bytes, zero_point: int = 0) -> NDArray[np.int8]:
    return values.view(np.int8) - np.int8(zero_point)


def _scale(blocks: Bytes) -> tuple[Levels, Levels]:
    return (_half(blocks, 0),), ()


def _scale_and_offset(blocks: Bytes) -> tuple[Levels, Levels]:
    return (_half(blocks, 0),), (_half(blocks, 2),)


def _power_of_two(blocks: Bytes) -> tuple[Levels, Levels]:
    with np.errstate(over="ignore"):  # 255 stands for NaN, and the infinity that it gives is refused alike
        return (np.ldexp(np.float32(1), blocks[:, :1].astype(np.int32) - 127),), ()


def _nvfp4(blocks: Bytes) -> tuple[Levels, Levels]:
    """FP8 with no sign bit, whose NaN stands for zero."""
    scales = blocks[:, :4]
    return ((scales & 0x7F) * (scales != 0x7F),), ()


def _q2_k(blocks: Bytes) -> tuple[Levels, Levels]:
    both = blocks[:, :16]
    return ((both & 15).view(np.int8), _half(blocks, 80)), ((both >> 4).view(np.int8), -_half(blocks, 82))


def _q3_k(blocks: Bytes) -> tuple[Levels, Levels]:
    scales = _read_planes(blocks, 16, _Plane(96, 4, run=8), _Plane(104, 2, run=4))
    return (_signed(scales, 32), _half(blocks, 108)), ()


def _q4_k(blocks: Bytes) -> tuple[Levels, Levels]:
    """Eight 6-bit scales and eight minimums lie in three words.

    The first four of each have a byte. The others have a nibble of the third word, and those bytes' top bits.
    """
    scales, minimums, nibbles = blocks[:, 4:16].view(np.uint32).T.copy()

    def six_bits(own: NDArray[np.uint32], low: NDArray[np.uint32]) -> NDArray[np.int8]:
        halves = own & 0x3F3F3F3F, low & 0x0F0F0F0F | own >> 2 & 0x30303030
        return np.stack(halves, axis=1).view(np.int8)

    return (six_bits(scales, nibbles), _half(blocks, 0)), (
        six_bits(minimums, nibbles >> 4),
        -_half(blocks, 2),
    )


def _q6_k(blocks: Bytes) -> tuple[Levels, Levels]:
    return (_signed(blocks[:, 192:208]), _half(blocks, 208)), ()


def _iq4_xs(blocks: Bytes) -> tuple[Levels, Levels]:
    scales = _read_planes(blocks, 8, _Plane(4, 4, run=1), _Plane(2, 2, run=1))
    return (_signed(scales, 32), _half(blocks, 0)), ()


@dataclass(frozen=True)
class _Layout:
    code_type: CodeType
    scales_and_offsets: Callable[[Bytes], tuple[Levels, Levels]]
    low: _Plane
    high: _Plane | None = None


_integers = CodeType.integers
_LAYOUTS = {
    TensorType.Q4_0: _Layout(INT4, _scale, _Plane(2, 4, run=16)),
    TensorType.Q4_1: _Layout(_integers(4, 0), _scale_and_offset, _Plane(4, 4, run=16)),
    TensorType.Q5_0: _Layout(_integers(5, 16), _scale, _Plane(6, 4, run=16), _Plane(2, 1, run=1)),
    TensorType.Q5_1: _Layout(_integers(5, 0), _scale_and_offset, _Plane(8, 4, run=16), _Plane(4, 1, run=1)),
    TensorType.Q8_0: _Layout(INT8, _scale, _Plane(2, 8, run=32)),
    TensorType.Q2_K: _Layout(_integers(2, 0), _q2_k, _Plane(16, 2, run=32)),
    TensorType.Q3_K: _Layout(_integers(3, 4), _q3_k, _Plane(32, 2, run=32), _Plane(0, 1, run=32)),
    TensorType.Q4_K: _Layout(_integers(4, 0), _q4_k, _Plane(16, 4, run=32)),
    TensorType.Q5_K: _Layout(_integers(5, 0), _q4_k, _Plane(48, 4, run=32), _Plane(16, 1, run=32)),
    TensorType.Q6_K: _Layout(_integers(6, 32), _q6_k, _Plane(0, 4, run=64), _Plane(128, 2, run=32)),
    TensorType.IQ4_NL: _Layout(_IQ4, _scale, _Plane(2, 4, run=16)),
    TensorType.IQ4_XS: _Layout(_IQ4, _iq4_xs, _Plane(8, 4, run=16)),
    TensorType.MXFP4: _Layout(FP4, _power_of_two, _Plane(1, 4, run=16)),
    TensorType.NVFP4: _Layout(FP4, _nvfp4, _Plane(4, 4, run=8)),
}
KEPT_TYPES = frozenset(_LAYOUTS)  # the types that stay quantized


@cache
def _thread_count() -> int:
    return min(host.usable_cores(), _MAX_THREADS)


def unpack(rows: Bytes, tensor_type: TensorType) -> QuantizedWeight:
    """`rows` is [outputs, bytes of each]. The result shares no memory with it."""
    layout = _LAYOUTS[tensor_type]
    values, block_bytes = gguf.GGML_QUANT_SIZES[tensor_type]
    blocks = rows.reshape(-1, block_bytes)
    codes = np.empty((len(blocks), values), np.uint8)
    step = _CHUNK_VALUES // values

    def read_codes(start: int) -> None:
        chunk = slice(start, start + step)
        codes[chunk] = _read_planes(blocks[chunk], values, layout.low, layout.high)

    with ThreadPoolExecutor(_thread_count()) as pool:
        list(pool.map(read_codes, range(0, len(blocks), step)))
    if tensor_type == TensorType.Q8_0:  # stored in two's complement
        codes ^= 128

    def by_output(level: NDArray[Any]) -> torch.Tensor:
        tensor = torch.from_numpy(level.reshape(len(rows), -1))
        if tensor_type == TensorType.NVFP4:
            return tensor.view(torch.float8_e4m3fn)
        return tensor.bfloat16() if tensor_type == TensorType.MXFP4 else tensor  # exact for a power of two

    scales, offsets = (tuple(map(by_output, levels)) for levels in layout.scales_and_offsets(blocks))
    return QuantizedWeight(
        torch.from_numpy(codes.reshape(len(rows), -1)),
        layout.code_type,
        GroupValues(scales),
        GroupValues(offsets) if offsets else None,
    )
