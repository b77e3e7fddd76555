"""The dense MLP: gated, as SwiGLU and GeGLU are, or plain."""

from dataclasses import dataclass
from typing import Generic

from longreach_engine.kernels.interface import Activations, MLPWeights, Op, ResidualOp
from longreach_engine.model.layers.output import load_output_projection
from longreach_engine.model.loader import WeightLoader


@dataclass(frozen=True)
class MLP(Generic[Activations]):
    gate_up_proj: Op[Activations]  # with the pre-norm and the activation fused in
    down_proj: ResidualOp[Activations]

    def forward(self, hidden: Activations) -> Activations:
        return self.down_proj(self.gate_up_proj(hidden), hidden)


@dataclass(frozen=True)
class MLPSpec:
    fused_gate_up: bool = False  # the checkpoint stores gate and up as one tensor
    pre_norm: str = "post_attention_layernorm"
    post_norm: str | None = None  # the name of a norm on the output, before the residual is added
    module: str = "mlp"

    def load(self, loader: WeightLoader[Activations], layer: int) -> MLP[Activations]:
        config, block = loader.config, f"model.layers.{layer}"
        pre_norm = loader.norm(f"{block}.{self.pre_norm}")
        size = config.shape.mlp_size(layer)
        mlp = load_mlp_weights(loader, f"{block}.{self.module}", size, self.fused_gate_up)
        return MLP(
            gate_up_proj=loader.kernels.gated_linear(mlp.gate, mlp.up, pre_norm, config.activation),
            down_proj=load_output_projection(
                loader, mlp.down, self.post_norm and f"{block}.{self.post_norm}"
            ),
        )


def load_mlp_weights(
    loader: WeightLoader[Activations], module: str, intermediate_size: int, fused_gate_up: bool = False
) -> MLPWeights:
    bias, gated = loader.config.mlp_bias, loader.config.shape.gated_mlp
    sizes = dict.fromkeys(("gate_proj", "up_proj") if gated else ("up_proj",), intermediate_size)
    parts = loader.column_parallel(module, sizes, bias, "gate_up_proj" if fused_gate_up else None)
    down = loader.row_parallel(f"{module}.down_proj", intermediate_size, bias)
    return MLPWeights(parts[0] if gated else None, parts[-1], down)
