"""Recurrent mixers: the gated delta rule and Mamba-2. `kernels/recurrence.py` has their arithmetic.

Under tensor parallelism each rank has a shard of the key heads, with the heads that use them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Generic, cast

import torch
from torch import Tensor

from longreach_engine.config import RecurrentShape
from longreach_engine.kernels.interface import (
    Activations,
    ForwardContext,
    LinearWeights,
    NormWeights,
    Op,
    RecurrentContext,
    ResidualOp,
)
from longreach_engine.kernels.recurrence import LayerState, RecurrentWeights
from longreach_engine.model.layers.output import load_output_projection
from longreach_engine.model.loader import WeightLoader
from longreach_engine.model.quantization import quantize


@dataclass(frozen=True)
class Recurrent(Generic[Activations]):
    layer: int  # selects its state in the context
    in_proj: Op[Activations]  # with the pre-norm fused in
    recurrence: Callable[[Activations, LayerState], Activations]
    out_proj: ResidualOp[Activations]

    def forward(
        self, hidden: Activations, context: ForwardContext[Activations], logits_rows_only: bool
    ) -> Activations:
        mixed = self.recurrence(self.in_proj(hidden), cast(RecurrentContext, context).state(self.layer))
        if logits_rows_only:
            mixed, hidden = context.logits_rows(mixed), context.logits_rows(hidden)
        return self.out_proj(mixed, hidden)


@dataclass(frozen=True)
class GatedDeltaNetSpec:
    def load(self, loader: WeightLoader[Activations], layer: int) -> Recurrent[Activations]:
        reader: _Reader[Activations] = _Reader(loader, f"model.layers.{layer}.linear_attn")
        shape: RecurrentShape = reader.shape
        qkv_sizes: list[int] = [reader.keys_width, reader.keys_width, reader.values_width]
        projections = [
            *reader.projection("in_proj_qkv", qkv_sizes),
            *reader.projection("in_proj_z", [reader.values_width]),
            *reader.projection("in_proj_a", [shape.heads]),
            *reader.projection("in_proj_b", [shape.heads]),
        ]
        conv, conv_bias = (torch.cat(parts) for parts in reader.convolution(qkv_sizes))
        # Unlike the family's other norms, this one is stored with no offset.
        norm = reader.own(reader.take("norm.weight", shape.value_size).repeat(shape.heads))
        pre_norm = loader.norm(f"model.layers.{layer}.input_layernorm")
        return reader.build(layer, pre_norm, projections, reader.weights(conv, conv_bias, norm, skip=None))


@dataclass(frozen=True)
class Mamba2Spec:
    def load(self, loader: WeightLoader[Activations], layer: int) -> Recurrent[Activations]:
        """The checkpoint's order is x, B, C, which are the recurrence's v, k and q."""
        reader: _Reader[Activations] = _Reader(loader, f"model.layers.{layer}.mixer")
        heads = reader.shape.heads
        vkq_sizes: list[int] = [reader.values_width, reader.keys_width, reader.keys_width]
        z, v, k, q, a = reader.projection("in_proj", [reader.values_width, *vkq_sizes, heads])
        conv, conv_bias = (torch.cat(parts[::-1]) for parts in reader.convolution(vkq_sizes))
        norm = reader.own(reader.take("norm.weight", reader.values_width))
        weights = reader.weights(conv, conv_bias, norm, skip=reader.own(reader.take("D", heads)))
        return reader.build(layer, loader.norm(f"model.layers.{layer}.norm"), [q, k, v, z, a], weights)


class _Reader(Generic[Activations]):
    """Reads this rank's shard of the tensors of one module."""

    def __init__(self, loader: WeightLoader[Activations], module: str) -> None:
        self._loader: WeightLoader[Activations] = loader
        self._module = module
        assert loader.config.shape.recurrent
        self.shape: RecurrentShape = loader.config.shape.recurrent
        self.keys_width = self.shape.key_heads * self.shape.key_size
        self.values_width = self.shape.heads * self.shape.value_size

    def take(self, name: str, *shape: int) -> Tensor:
        return self._loader.weights.take(f"{self._module}.{name}", *shape).float()

    def own(self, by_head: Tensor) -> Tensor:
        """A copy, since the tensor may be a view of a memory-mapped checkpoint."""
        return by_head[self._loader.tp_group.shard(len(by_head))].clone()

    def projection(self, name: str, sizes: list[int]) -> list[LinearWeights]:
        """The parts of a projection of the hidden state, each of which is sharded by itself."""
        loader = self._loader
        whole = loader.replicated(
            f"{self._module}.{name}", sum(sizes), loader.config.shape.hidden_size, False
        )
        parts = (whole.select(slice(*edges)) for edges in pairwise(accumulate(sizes, initial=0)))
        shards = (part.select(loader.tp_group.shard(len(part.weight))) for part in parts)
        return [quantize(shard, loader.quantization) for shard in shards]

    def convolution(self, sizes: list[int]) -> tuple[list[Tensor], list[Tensor]]:
        """The parts of its weight, each [channels, conv width], and those of its bias."""
        channels, has_bias = sum(sizes), self._loader.config.conv_bias
        weight = self.take("conv1d.weight", channels, 1, self.shape.conv_width)[:, 0]
        bias = self.take("conv1d.bias", channels) if has_bias else weight.new_zeros(channels)
        return list(map(self.own, weight.split(sizes))), list(map(self.own, bias.split(sizes)))

    def weights(self, conv: Tensor, conv_bias: Tensor, norm: Tensor, skip: Tensor | None) -> RecurrentWeights:
        config, heads = self._loader.config, self.shape.heads
        return RecurrentWeights(
            self.shape.shard(self._loader.tp_group.size),
            conv=conv.T.contiguous(),
            conv_bias=conv_bias,
            decay_rate=-self.own(self.take("A_log", heads)).exp(),
            dt_bias=self.own(self.take("dt_bias", heads)),
            norm=norm,
            norm_epsilon=config.norm_epsilon,
            skip=skip,
            dt_limits=config.dt_limits,
        )

    def build(
        self, layer: int, pre_norm: NormWeights, projections: list[LinearWeights], weights: RecurrentWeights
    ) -> Recurrent[Activations]:
        loader = self._loader
        out = loader.row_parallel(f"{self._module}.out_proj", self.values_width, bias=False)
        return Recurrent(
            layer,
            in_proj=loader.kernels.merged_linear(projections, pre_norm),
            recurrence=loader.kernels.recurrence(weights),
            out_proj=load_output_projection(loader, out, post_norm=None),
        )
