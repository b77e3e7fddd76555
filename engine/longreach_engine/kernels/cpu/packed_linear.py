"""A linear layer whose weights are repacked at load time, into the layout that `linear.py` states."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from longreach_engine.kernels.cpu.epilogue import Epilogue
from longreach_engine.kernels.cpu.gemm import PANEL_WIDTH
from longreach_engine.kernels.cpu.instructions import LANES
from longreach_engine.kernels.cpu.linear import Panels, linear
from longreach_engine.kernels.cpu.memory import Arena, Floats
from longreach_engine.kernels.cpu.packing import GROUP_ROWS, STORED_ROWS, pack_weights
from longreach_engine.kernels.cpu.quantized.packed import host_instructions, packables, product_address
from longreach_engine.kernels.interface import LinearWeights, NormWeights
from longreach_engine.kernels.quantized_weight import as_floats


@dataclass(frozen=True, slots=True)
class PackedLinear:
    norm_weight: Floats  # empty if there is no norm
    epsilon: float
    panels: Panels
    epilogue: Epilogue
    outputs: int  # rounded up to whole vectors
    threads: int

    def forward(self, x: Floats, out: Floats | None = None) -> Floats:
        """With the ADD_RESIDUAL epilogue, `out` is the residual, and is updated in place."""
        if out is None:
            out = np.empty((len(x), self.outputs), np.float32)
        linear(x, self.norm_weight, self.epsilon, self.panels, self.epilogue, out, self.threads)
        return out


def pack_linear(
    parts: list[LinearWeights], norm: NormWeights | None, epilogue: Epilogue, arena: Arena, threads: int
) -> PackedLinear:
    """`parts` is one layer, or a gate and an up projection, which share each panel."""
    panels = allocate_panels(parts, arena, layers=1)
    pack_layer(parts, panels, 0)
    outputs = len(parts[0].weight)
    return PackedLinear(
        norm_weight=norm.weight.float().numpy().copy() if norm else np.empty(0, np.float32),
        epsilon=norm.epsilon if norm else 0.0,
        panels=panels,
        epilogue=epilogue,
        outputs=outputs + -outputs % LANES,
        threads=threads,
    )


def allocate_panels(parts: list[LinearWeights], arena: Arena, layers: int) -> Panels:
    """Room for that many layers like this one, end to end."""
    panels, inputs = layers * _panel_shape(parts)[0], parts[0].weight.shape[1]
    scale_bias = np.zeros((panels, 2, PANEL_WIDTH), np.float32)
    if quantized := packables([part.weight for part in parts]):
        first, format_ = quantized[0], quantized[0].format
        weights = arena.allocate(panels, first.panel_bytes // 2).view(np.uint8)
        product = product_address(format_, host_instructions())
        return Panels(weights, scale_bias, first.padded_inputs, product, not format_.floating)
    packed = arena.allocate(panels, inputs // GROUP_ROWS * STORED_ROWS * PANEL_WIDTH)
    return Panels(packed.view(np.uint32), scale_bias, inputs)


def pack_layer(parts: list[LinearWeights], target: Panels, index: int) -> None:
    """Fill the place of one layer, from `allocate_panels`."""
    panels, channels = _panel_shape(parts)
    own = slice(index * panels, (index + 1) * panels)
    weights, scale_bias = target.weights[own], target.scale_bias[own]
    by_part = torch.from_numpy(scale_bias).unflatten(2, (len(parts), channels))
    for column, part in enumerate(parts):
        if part.bias is not None:
            by_part[:, 1, column] = _split_into_panels(part.bias, channels)
    if quantized := packables([part.weight for part in parts]):
        for column, weight in enumerate(quantized):
            by_part[:, 0, column] = _split_into_panels(weight.channel_scales, channels)
            weight.pack(weights.view(np.uint8), column * channels, channels)
    else:  # packing into 12 bits chooses the scales
        packed = weights.view(np.uint16).reshape(panels, -1, 2 * PANEL_WIDTH)
        pack_weights(_interleave(parts), packed, scale_bias[:, 0])


def _panel_shape(parts: list[LinearWeights]) -> tuple[int, int]:
    """The number of panels, and how many of each part's output channels a panel holds."""
    channels = PANEL_WIDTH // len(parts)
    return -(-len(parts[0].weight) // channels), channels


def _split_into_panels(tensor: Tensor, channels: int) -> Tensor:
    """[outputs, ...] -> [panels, channels, ...], padded with zeros."""
    if padding := -len(tensor) % channels:
        tensor = torch.cat([tensor, tensor.new_zeros(padding, *tensor.shape[1:])])
    return tensor.reshape(-1, channels, *tensor.shape[1:])


def _interleave(parts: list[LinearWeights]) -> np.ndarray:
    """The bytes of [panels, input pairs, PANEL_WIDTH pairs], as uint16. A pair moves as one int32."""
    panels, channels = _panel_shape(parts)
    interleaved = torch.empty(panels, parts[0].weight.shape[1] // 2, len(parts), channels, dtype=torch.int32)
    for index, part in enumerate(parts):
        pairs = as_floats(part.weight).bfloat16().contiguous().view(torch.int32)
        interleaved[:, :, index] = _split_into_panels(pairs, channels).transpose(1, 2)
    return interleaved.flatten(2).numpy().view(np.uint16)
