"""A checkpoint's hyperparameters, in the form that every family shares."""

import math
from dataclasses import dataclass, replace
from typing import Any

from longreach_engine.config import ModelShape
from longreach_engine.kernels.interface import Activation
from longreach_engine.positions.rope_config import RopeConfig


@dataclass(frozen=True)
class QuantizationScheme:
    """How a checkpoint's matrices are stored. They need not all be alike."""

    method: str
    bits: frozenset[float]  # the widths that codes can have
    group_sizes: frozenset[int] = frozenset()  # and the sides of a group or block that shares a scale
    act_order: bool = False  # whether a group's inputs are scattered
    asymmetric: bool = False  # whether every matrix must have zero points


@dataclass(frozen=True)
class ModelConfig:
    model_type: str  # a key of `FAMILIES`
    shape: ModelShape
    rope_configs: list[RopeConfig]  # `LayerKind.rope` indexes these
    activation: Activation
    norm_epsilon: float
    norm_offset: float  # added to each stored norm weight
    attention_bias: bool
    mlp_bias: bool
    embedding_scale: float
    logit_scale: float
    eos_tokens: frozenset[int]
    attention_sinks: bool = False  # whether each head has a learned score that joins its softmax
    logit_soft_cap: float | None = None  # logits become cap * tanh(logits / cap)
    conv_bias: bool = False  # these two are of recurrent layers
    dt_limits: tuple[float, float] = (0.0, math.inf)
    # The settings that are read differently than transformers reads them, and their values here.
    corrections: tuple[tuple[str, float | str], ...] = ()
    ignored_keys: tuple[str, ...] = ()  # of config.json, which transformers does not read either
    quantization: QuantizationScheme | None = None

    @property
    def has_act_order(self) -> bool:
        return bool(self.quantization and self.quantization.act_order)

    def with_shape(self, **changes: Any) -> "ModelConfig":
        return replace(self, shape=replace(self.shape, **changes))
