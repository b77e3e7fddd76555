"""A checkpoint's hyperparameters, in the form that every family shares."""

from dataclasses import dataclass

from longreach_engine.config import ModelShape
from longreach_engine.kernels.interface import Activation
from longreach_engine.positions.rope_config import RopeConfig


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
    # The settings that are read differently than transformers reads them, and their values here.
    corrections: tuple[tuple[str, float | str], ...] = ()
    ignored_keys: tuple[str, ...] = ()  # of config.json, which transformers does not read either
