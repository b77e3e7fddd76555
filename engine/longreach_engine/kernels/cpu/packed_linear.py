"""A linear layer whose weights are repacked at load time, into the layout that `linear.py` states."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from longreach_engine.kernels.cpu.epilogue import Epilogue
from longreach_engine.kernels.cpu.gemm import PANEL_WIDTH
from longreach_engine.kernels.cpu.instructions import LANES
from longreach_engine.kernels.cpu.linear import PackedWeights, linear
from longreach_engine.kernels.cpu.memory import Arena, Floats
from longreach_engine.kernels.cpu.packing import GROUP_ROWS, STORED_ROWS, pack_weights
from longreach_engine.kernels.interface import LinearWeights, NormWeights


@dataclass(frozen=True, slots=True)
class PackedLinear:
    norm_weight: Floats  # empty if there is no norm
    epsilon: float
    weights: PackedWeights
    scale_bias: Floats
    epilogue: Epilogue
    outputs: int  # rounded up to whole vectors
    threads: int

    def forward(self, x: Floats, out: Floats | None = None) -> Floats:
        """With the ADD_RESIDUAL epilogue, `out` is the residual, and is updated in place."""
        if out is None:
            out = np.empty((len(x), self.outputs), np.float32)
        linear(
            x, self.norm_weight, self.epsilon, self.weights, self.scale_bias, self.epilogue, out, self.threads
        )
        return out


def pack_linear(
    parts: list[LinearWeights], norm: NormWeights | None, epilogue: Epilogue, arena: Arena, threads: int
) -> PackedLinear:
    """`parts` is one layer, or a gate and an up projection, which share each panel."""
    scale_bias = _scales_and_biases(parts)
    if parts[0].scales is None:
        weights = _pack_bfloat16(parts, arena, scales=scale_bias[0])
    else:
        weights = _pack_int8(parts, arena)
    outputs = len(parts[0].weight)
    return PackedLinear(
        norm_weight=norm.weight.float().numpy().copy() if norm else np.empty(0, np.float32),
        epsilon=norm.epsilon if norm else 0.0,
        weights=weights,
        scale_bias=scale_bias.reshape(2, -1),
        epilogue=epilogue,
        outputs=outputs + -outputs % LANES,
        threads=threads,
    )


def _panel_shape(parts: list[LinearWeights]) -> tuple[int, int]:
    """The number of panels, and how many of each part's output channels a panel holds."""
    channels = PANEL_WIDTH // len(parts)
    return -(-len(parts[0].weight) // channels), channels


def _split_into_panels(tensor: Tensor, channels: int) -> Tensor:
    """[outputs, ...] -> [panels, channels, ...], padded with zeros."""
    if padding := -len(tensor) % channels:
        tensor = torch.cat([tensor, tensor.new_zeros(padding, *tensor.shape[1:])])
    return tensor.reshape(-1, channels, *tensor.shape[1:])


def _scales_and_biases(parts: list[LinearWeights]) -> Floats:
    """[scale or bias, panels, PANEL_WIDTH], with zeros for what a part lacks."""
    panels, channels = _panel_shape(parts)
    both = torch.zeros(2, panels, len(parts), channels)
    for index, part in enumerate(parts):
        for target, values in zip(both, (part.scales, part.bias), strict=True):
            if values is not None:
                target[:, index] = _split_into_panels(values, channels)
    return both.flatten(2).numpy()


def _interleave(parts: list[LinearWeights], dtype: torch.dtype, pair_dtype: torch.dtype) -> np.ndarray:
    """The bytes of [panels, input pairs, PANEL_WIDTH pairs], as uint16. A pair moves as one `pair_dtype`."""
    panels, channels = _panel_shape(parts)
    interleaved = torch.empty(panels, parts[0].weight.shape[1] // 2, len(parts), channels, dtype=pair_dtype)
    for index, part in enumerate(parts):
        pairs = part.weight.to(dtype).contiguous().view(pair_dtype)
        interleaved[:, :, index] = _split_into_panels(pairs, channels).transpose(1, 2)
    return interleaved.flatten(2).numpy().view(np.uint16)


def _pack_bfloat16(parts: list[LinearWeights], arena: Arena, scales: Floats) -> PackedWeights:
    """Pack the weights into 12 bits, and write the scales that this chooses into `scales`."""
    weights = _interleave(parts, torch.bfloat16, torch.int32)
    panels, rows, width = weights.shape
    packed = arena.allocate(panels, rows // GROUP_ROWS * STORED_ROWS, width)
    pack_weights(weights, packed, scales)
    return packed.reshape(panels, -1).view(np.uint32)


def _pack_int8(parts: list[LinearWeights], arena: Arena) -> PackedWeights:
    weights = _interleave(parts, torch.int8, torch.int16)
    packed = arena.allocate(*weights.shape)
    packed[...] = weights
    return packed.reshape(len(packed), -1).view(np.int8)
