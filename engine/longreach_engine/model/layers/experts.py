"""Reading a layer's experts, one at a time. Under tensor parallelism each rank has a shard of every one."""

from collections.abc import Iterator
from dataclasses import replace

from torch.nn import functional

from longreach_engine.errors import StartupError
from longreach_engine.kernels.interface import Activations, LinearWeights, MLPWeights
from longreach_engine.kernels.quantized_weight import Matrix, as_floats, select_inputs
from longreach_engine.model.layers.mlp import load_mlp_weights
from longreach_engine.model.loader import WeightLoader
from longreach_engine.model.quantization import quantize
from longreach_engine.moe_config import MoEConfig


def load_experts(loader: WeightLoader[Activations], module: str, moe: MoEConfig) -> Iterator[MLPWeights]:
    formats = set()
    for index in range(moe.num_experts):
        expert = load_mlp_weights(loader, f"{module}.{index}", moe.intermediate_size)
        formats.add(expert.format)
        if len(formats) > 1 and not loader.config.has_act_order:  # which widens them all
            raise StartupError(
                f"{module}.{index} is not quantized as the experts before it are, which is not supported. "
                "Use another quantization of this model."
            )
        yield expert


def load_interleaved_experts(
    loader: WeightLoader[Activations], module: str, moe: MoEConfig
) -> Iterator[MLPWeights]:
    """gpt-oss stores [expert, inputs, outputs], with biases, and gate and up alternate along the outputs.

    A reader of quantized experts lists them one by one, as other families have them, but with biases.
    """
    if f"{module}.0.up_proj.weight" in loader.weights:
        yield from load_experts(replace(loader, config=replace(loader.config, mlp_bias=True)), module, moe)
        return
    hidden_size, size, take = loader.config.shape.hidden_size, moe.intermediate_size, loader.weights.take
    gate_ups = take(f"{module}.gate_up_proj", moe.num_experts, hidden_size, 2 * size)
    gate_up_biases = take(f"{module}.gate_up_proj_bias", moe.num_experts, 2 * size)
    downs = take(f"{module}.down_proj", moe.num_experts, size, hidden_size)
    down_biases = take(f"{module}.down_proj_bias", moe.num_experts, hidden_size)
    for index in range(moe.num_experts):
        gate_up = LinearWeights(gate_ups[index].T.contiguous(), gate_up_biases[index])
        gate, up = (gate_up.select(slice(first, None, 2)) for first in range(2))
        yield _shard(loader, gate, up, LinearWeights(downs[index].T.contiguous(), down_biases[index]))


def load_shared_experts(
    loader: WeightLoader[Activations], module: str, moe: MoEConfig
) -> Iterator[MLPWeights]:
    """Cut the shared expert into experts of the routed ones' size. The last is padded with zeros."""
    if not moe.shared_size:
        return
    shape, size = loader.config.shape, moe.intermediate_size
    padding = -moe.shared_size % size

    def take(name: str, outputs: int, inputs: int, pads: tuple[int, ...]) -> Matrix:
        whole = loader.weights.take_matrix(f"{module}.{name}.weight", outputs, inputs)
        return functional.pad(as_floats(whole), pads) if padding else whole

    sizes, below = (moe.shared_size, shape.hidden_size), (0, 0, 0, padding)
    gate = LinearWeights(take("gate_proj", *sizes, below)) if shape.gated_mlp else None
    up = LinearWeights(take("up_proj", *sizes, below))
    down = take("down_proj", shape.hidden_size, moe.shared_size, (0, padding))
    for start in range(0, moe.shared_size, size):
        units = slice(start, start + size)
        yield _shard(
            loader, gate and gate.select(units), up.select(units), LinearWeights(select_inputs(down, units))
        )


def _shard(
    loader: WeightLoader[Activations], gate: LinearWeights | None, up: LinearWeights, down: LinearWeights
) -> MLPWeights:
    """This rank's units of an expert, quantized. The ranks' results are summed, so one has the last bias."""
    units, quantization = loader.tp_group.shard(len(up.weight)), loader.quantization
    down = LinearWeights(select_inputs(down.weight, units), down.bias if loader.tp_group.rank == 0 else None)
    return MLPWeights(
        gate and quantize(gate.select(units), quantization),
        quantize(up.select(units), quantization),
        quantize(down, quantization),
    )
