"""Products with a tile of int8 KV, which is loaded as int16: each element is two neighbours of a head.

Shared memory can hand the tensor cores a transposed tile only if its elements have 16 bits. So a product is
made of two halves, one for a head's even dimensions and one for its odd ones.
"""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

# Each widens the low byte of both halves of a register. The byte goes into the mantissa of a power of two,
# which is then subtracted. bfloat16 has room for seven bits, so the sign bit goes into what is subtracted.
_TO_BFLOAT16 = tl.constexpr("""{
    .reg .b32 low, sign, one;
    lop3.b32 low, $1, 0x007f007f, 0x43004300, 0xea;
    lop3.b32 sign, $1, 0x00800080, 0xc300c300, 0xea;
    mov.b32 one, 0x3f803f80;
    fma.rn.bf16x2 $0, low, one, sign;
}""")


@triton.jit
def _low_bytes(pairs: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    if dtype == tl.bfloat16 and cuda_capability_geq(8, 0):
        return tl.inline_asm_elementwise(_TO_BFLOAT16, "=r,r", [pairs], tl.bfloat16, is_pure=True, pack=2)
    else:
        return pairs.to(tl.int8).to(dtype)


@triton.jit
def _high_bytes(pairs: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    if dtype == tl.bfloat16 and cuda_capability_geq(8, 0):
        shifted = tl.inline_asm_elementwise(
            "shr.b32 $0, $1, 8;", "=r,r", [pairs], tl.int16, is_pure=True, pack=2
        )
    else:
        shifted = pairs >> 8
    return _low_bytes(shifted, dtype)


@triton.jit
def _split_columns(tile: tl.tensor) -> tl.tuple:
    return tl.split(tl.reshape(tile, (tile.shape[0], tile.shape[1] // 2, 2)))


@triton.jit
def dot_keys(queries: tl.tensor, pairs: tl.tensor) -> tl.tensor:
    """queries @ keys.T"""
    even, odd = _split_columns(queries)
    pairs = tl.trans(pairs)
    scores = tl.dot(even, _low_bytes(pairs, even.dtype), input_precision="ieee")
    return tl.dot(odd, _high_bytes(pairs, odd.dtype), scores, input_precision="ieee")


@triton.jit
def dot_values(weights: tl.tensor, pairs: tl.tensor, total: tl.tensor) -> tl.tensor:
    """total + weights @ values"""
    even, odd = _split_columns(total)
    even = tl.dot(weights, _low_bytes(pairs, weights.dtype), even, input_precision="ieee")
    odd = tl.dot(weights, _high_bytes(pairs, weights.dtype), odd, input_precision="ieee")
    return tl.interleave(even, odd)
