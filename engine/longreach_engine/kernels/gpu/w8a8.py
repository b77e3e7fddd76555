"""W8A8 GEMM for large batches, on the GPU's own int8 and FP8 tensor cores, through torch.

Each row of activations is quantized to the weight's type, with a scale of its own.

    x             [M, K]
    row_scales    [M, 1] in float32
    weight        [N, K] in int8 or FP8. Both of torch's ops want its transpose, which is column-major.
    scales, bias  [N]
    out           [M, N]
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from longreach_engine.kernels.interface import MIN_AMAX

_ALIGNMENT = 16  # of N and K: `_scaled_mm` needs 16, and `_int_mm` 8. The latter also needs M above 16.
_TILE_COLUMNS = 1024
_MIN_AMAX = tl.constexpr(MIN_AMAX)


@triton.jit
def _quantize_rows(
    x: tl.tensor, quantized: tl.tensor, row_scales: tl.tensor, LARGEST: tl.constexpr, K: tl.constexpr,
    PADDED_K: tl.constexpr,
) -> None:  # fmt: skip
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED_K)
    values = tl.load(x + row * K + columns, columns < K, 0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values)), _MIN_AMAX) / LARGEST
    # Rounding loses a NaN, so the scale carries it: this sum is 0 unless the row has a NaN or an infinity.
    tl.store(row_scales + row, scale + tl.sum(values * 0))
    scaled = values / scale
    if quantized.dtype.element_ty == tl.int8:
        scaled = tl.floor(scaled + 0.5)
    else:  # Round to E4M3's three bits here, since the cast in Triton's interpreter drops a rounding's carry.
        scaled = ((scaled.to(tl.int32, bitcast=True) + (1 << 19)) >> 20 << 20).to(tl.float32, bitcast=True)
    tl.store(quantized + row * K + columns, scaled, columns < K)


@triton.jit
def _rescale(
    products: tl.tensor, row_scales: tl.tensor, scales: tl.tensor, out: tl.tensor, N: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)
    total = tl.load(products + row * N + columns, columns < N, 0).to(tl.float32)
    total *= tl.load(row_scales + row) * tl.load(scales + columns, columns < N, 0.0)
    tl.store(out + row * N + columns, total, columns < N)


def supports(weight: Tensor) -> bool:
    return weight.dtype in (torch.int8, torch.float8_e4m3fn) and all(
        size % _ALIGNMENT == 0 for size in weight.shape
    )


def w8a8_gemm(x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    m, (n, k), is_int8 = len(x), weight.shape, weight.dtype == torch.int8
    quantized, row_scales = weight.new_empty(m, k), scales.new_empty(m, 1)
    largest = (torch.iinfo if is_int8 else torch.finfo)(weight.dtype).max
    _quantize_rows[(m,)](x, quantized, row_scales, largest, k, triton.next_power_of_2(k), num_warps=16)
    if is_int8:
        out = x.new_empty(m, n)
        _rescale[m, triton.cdiv(n, _TILE_COLUMNS)](
            torch._int_mm(quantized, weight.T), row_scales, scales, out, n, _TILE_COLUMNS
        )
    else:  # with scales by row, bfloat16 is the one output type that every GPU with FP8 has
        out = torch._scaled_mm(quantized, weight.T, row_scales, scales[None], out_dtype=torch.bfloat16)
        out = out.to(x.dtype)
    return out if bias is None else out.add_(bias)
