"""Random quantized weights in the shapes that real formats have."""

import torch

from longreach_engine.kernels.quantized_weight import (
    FP4,
    FP8,
    INT4,
    INT8,
    CodeType,
    GroupValues,
    QuantizedWeight,
)

_integers = CodeType.integers
_IQ4 = CodeType("iq4", (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113))
_CHANNEL = (torch.float32, None)


def _two_levels(group):
    return [(torch.int8, group), (torch.float16, 256)]


# Each has a code type, and the levels of its scales and of its offsets as (dtype, inputs in a group).
FORMATS = {
    "Q2_K": (_integers(2, 0), _two_levels(16), _two_levels(16)),
    "Q3_K": (_integers(3, 4), _two_levels(16), []),
    "Q4_0": (INT4, [(torch.float16, 32)], []),
    "Q4_K": (_integers(4, 0), _two_levels(32), _two_levels(32)),
    "Q5_0": (_integers(5, 16), [(torch.float16, 32)], []),
    "Q6_K": (_integers(6, 32), _two_levels(16), []),
    "Q8_0": (INT8, [(torch.float16, 32)], []),
    "IQ4_XS": (_IQ4, _two_levels(32), []),
    "MXFP4": (FP4, [(torch.bfloat16, 32)], []),
    "NVFP4": (FP4, [(torch.float8_e4m3fn, 16), _CHANNEL], []),
    "AWQ": (INT4, [(torch.float16, 128)], [(torch.uint8, 128), (torch.float16, 128)]),
    "int8": (INT8, [_CHANNEL], []),
    "uint8": (_integers(8, 0), [_CHANNEL], [_CHANNEL]),
    "fp8": (FP8, [_CHANNEL], []),
    "fp8-block": (FP8, [(torch.float32, 128)], []),
}


def random_weight(name, outputs, inputs):
    """Its outputs are of the order of its inputs."""
    code_type, scales, offsets = FORMATS[name]
    table = torch.tensor(code_type.table, dtype=torch.float32)
    finite = table.isfinite().nonzero()[:, 0].to(torch.uint8)
    codes = finite[torch.randint(len(finite), (outputs, inputs), dtype=torch.int32)]

    def values(levels, size):
        shapes = [(outputs, inputs // (group or inputs)) for _, group in levels]
        fine = [
            torch.randint(-30 * dtype.is_signed, 31, shape).to(dtype)
            for (dtype, _), shape in zip(levels[:-1], shapes, strict=False)
        ]
        coarse = (torch.rand(shapes[-1]) + 0.5) * size / 18 ** len(fine)
        return GroupValues((*fine, coarse.to(levels[-1][0])))

    size = inputs**-0.5
    scale = size / table[finite.int()].square().mean().sqrt()
    return QuantizedWeight(
        codes, code_type, values(scales, scale), values(offsets, size) if offsets else None
    )
