"""What a checkpoint's config says, checked against what the decoder can do."""

import math
from dataclasses import dataclass
from pathlib import Path

from transformers import LlamaConfig

from longreach_engine.config import ModelShape
from longreach_engine.errors import StartupError
from longreach_engine.jsonfile import read_json
from longreach_engine.positions.checkpoint import Rotary, read_rotary

# Settings that change the arithmetic, each with the values that the decoder implements.
_IMPLEMENTED = {
    "model_type": ("llama",),
    "architectures": (None, ["LlamaForCausalLM"], ["LLaMAForCausalLM"]),
    "hidden_act": (None, "silu", "swish"),
    "quantization_config": (None,),
    "sliding_window": (None,),
    "rope_interleaved": (None, False),
}
_SIZES = {
    "num_hidden_layers": "layers",
    "hidden_size": "hidden",
    "intermediate_size": "mlp",
    "num_attention_heads": "heads",
    "num_key_value_heads": "kv_heads",
    "head_dim": "head_size",
    "vocab_size": "vocabulary",
}


@dataclass(frozen=True)
class Description:
    shape: ModelShape
    rotary: Rotary
    norm_epsilon: float
    attention_bias: bool
    mlp_bias: bool
    eos_tokens: frozenset[int]


def describe(folder: Path) -> Description:
    path = folder / "config.json"
    settings = read_json(path)
    for name, values in _IMPLEMENTED.items():
        if settings.get(name) not in values:
            raise StartupError(
                f"{path} has {name} = {settings.get(name)!r}, which is not supported. "
                "Longreach runs unquantized Llama-family checkpoints."
            )
    try:
        return _describe(LlamaConfig.from_dict(settings), folder)
    except StartupError:
        raise
    except Exception as error:  # transformers' validators share no narrower base
        raise StartupError(f"{path} is not a valid config: {' '.join(str(error).split())}") from None


def _describe(config: LlamaConfig, folder: Path) -> Description:
    values = config.to_dict()
    shape = ModelShape(
        **{ours: values[name] for name, ours in _SIZES.items()}, tied=values["tie_word_embeddings"]
    )
    for name in (*_SIZES, "rms_norm_eps"):
        if not 0 < values[name] < math.inf:
            raise ValueError(f"{name} is {values[name]}; it must be above 0.")
    if shape.heads % shape.kv_heads:
        raise ValueError(f"{shape.heads} heads do not divide among {shape.kv_heads} key-value heads.")

    # A chat model's end-of-turn token is often named in generation_config.json alone.
    eos_tokens: set[int | None] = set()
    for source in (values, read_json(folder / "generation_config.json", optional=True)):
        named = source.get("eos_token_id")
        eos_tokens.update(named if isinstance(named, list) else [named])
    if not all(isinstance(token, int | None) for token in eos_tokens):
        raise StartupError(f"eos_token_id in {folder} must be token ids, not {eos_tokens}.")
    return Description(
        shape,
        read_rotary(values["rope_parameters"], shape.head_size, values["max_position_embeddings"]),
        values["rms_norm_eps"],
        values["attention_bias"],
        values["mlp_bias"],
        frozenset(token for token in eos_tokens if token is not None),
    )
