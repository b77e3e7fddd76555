"""What a model family states about itself. The defaults are Llama's."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from longreach_engine.config import MixerKind
from longreach_engine.model.config import ModelConfig
from longreach_engine.model.layers.attention import AttentionSpec
from longreach_engine.model.layers.interface import FeedForwardSpec, MixerSpec
from longreach_engine.model.layers.mlp import MLPSpec

HFConfig = dict[str, Any]  # settings under transformers' names

_LLAMA_ATTENTION, _LLAMA_MLP = AttentionSpec(), MLPSpec()


@dataclass(frozen=True)
class Family:
    """It holds only what `config.json` does not say, and the keys that the family has there.

    Sizes, biases, sliding windows, RoPE and multipliers are read by `checkpoint/config.py`.
    """

    config_class: str  # its name in transformers
    architectures: tuple[str, ...]
    settings: tuple[str, ...]  # the keys of config.json that it reads, besides those of every family
    attention: MixerSpec = _LLAMA_ATTENTION
    feed_forward: FeedForwardSpec = _LLAMA_MLP
    _: KW_ONLY
    recurrent: MixerSpec | None = None
    other_layers: Mapping[str, MixerKind] = field(default_factory=dict)  # `layer_types` without attention
    # Adds what the family's own settings say to the config. It raises ValueError for a bad one.
    configure: Callable[[HFConfig, ModelConfig], ModelConfig] | None = None

    aliases: Mapping[str, str] = field(default_factory=dict)  # Llama's name for a key, and the family's
    # Keys that change the arithmetic, unless they are null or have one of the values here.
    restricted: Mapping[str, tuple[object, ...]] = field(default_factory=dict)
    inert: tuple[str, ...] = ()  # keys that do not change the logits
    rope_settings: tuple[str, ...] = ()  # keys of `rope_parameters` that do not change the rotation of text

    has_rope: bool = True
    partial_rotary: bool = False  # whether it honours `partial_rotary_factor`
    mixed_layers: bool = True  # whether `layer_types` can exempt layers from its sliding window
    norm_offset: float = 0.0  # added to each stored norm weight
    scaled_embedding: bool = False  # whether embeddings are multiplied by sqrt(hidden size)
    layer_scalar: bool = False  # whether each block ends by multiplying the residual stream by a weight


def positive(hf: HFConfig, name: str) -> Any:
    """The value of a setting that must be above 0."""
    value = hf.get(name)
    if not (isinstance(value, int | float) and 0 < value < float("inf")):
        raise ValueError(f"{name} is {value}; it must be above 0.")
    return value


def check_multiple(hf: HFConfig, name: str, of: str) -> None:
    if positive(hf, name) % positive(hf, of):
        raise ValueError(f"{name} is {hf[name]}, which is not a multiple of {of}, {hf[of]}.")


def expert_counts(hf: HFConfig, experts: str, top_k: str = "num_experts_per_tok") -> tuple[int, int]:
    """The values of those two settings."""
    if positive(hf, top_k) > positive(hf, experts):
        raise ValueError(f"{top_k} is {hf[top_k]}, but there are {hf[experts]} experts.")
    return hf[experts], hf[top_k]
