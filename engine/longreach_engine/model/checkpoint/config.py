"""Reading a checkpoint's `config.json`, and refusing settings that the decoder does not implement."""

import math
from dataclasses import fields, replace
from typing import Any

import transformers

from longreach_engine.config import ModelShape
from longreach_engine.errors import StartupError
from longreach_engine.memory_path import AnyPath
from longreach_engine.model.checkpoint.known_settings import (
    ACTIVATIONS,
    honoured_keys,
    ignored_keys,
    unsupported_keys,
)
from longreach_engine.model.checkpoint.layer_kinds import read_heads_by_type, read_layers
from longreach_engine.model.checkpoint.quantized.scheme import read_scheme
from longreach_engine.model.checkpoint.rope_settings import merge_rope_scaling, plain_attention_window
from longreach_engine.model.config import ModelConfig
from longreach_engine.model.families import FAMILIES, MULTIMODAL
from longreach_engine.model.families.family import Family, HFConfig, positive
from longreach_engine.system.jsonfile import read_json

_SHAPE_FIELDS = {  # transformers' name, and `ModelShape`'s
    "num_hidden_layers": "layers",
    "hidden_size": "hidden_size",
    "intermediate_size": "intermediate_size",
    "num_attention_heads": "heads",
    "num_key_value_heads": "kv_heads",
    "head_dim": "head_size",
    "vocab_size": "vocab_size",
}
_POSITIVE = (
    *_SHAPE_FIELDS,
    "rms_norm_eps",
    "sliding_window",
    "query_pre_attn_scalar",
    "num_experts_per_tok",
    "attention_multiplier",
    "residual_multiplier",
    "logits_scaling",
)


def read_model_config(folder: AnyPath, rope_base: float | None = None) -> ModelConfig:
    path = folder / "config.json"
    whole_file = read_json(path)
    saved = {name: _decode_floats(value) for name, value in _text_config(whole_file).items()}
    model_type = str(saved.get("model_type"))
    if model_type not in FAMILIES:
        raise StartupError(
            f"{path} has model_type = {saved.get('model_type')!r}, which is not supported. "
            f"Longreach runs {', '.join([*FAMILIES, *MULTIMODAL])}."
        )
    quantization = read_scheme(folder, saved.pop("quantization_config", None))
    family = FAMILIES[model_type]
    config_class = getattr(transformers, family.config_class)
    defaults = {each.name: each.default for each in fields(config_class)}
    unsupported = unsupported_keys(saved, family, defaults)
    if not _is_language_model(saved.get("architectures")):
        unsupported.append("architectures")
    if unsupported:
        name = unsupported[0]
        raise StartupError(f"{path} has {name} = {saved[name]!r}, which is not supported for {model_type}.")
    ignored = tuple(ignored_keys(saved, family, defaults))
    try:
        saved, corrections = merge_rope_scaling(saved, config_class.default_theta, rope_base)
        parsed = config_class.from_dict(saved)  # fills in defaults, and normalizes older spellings
        hf = _read_settings(parsed, family)
        if window := plain_attention_window(saved, hf["max_position_embeddings"]):
            hf["plain_attention_window"] = corrections["window"] = window
        model = _model_config(model_type, hf, rope_base, read_eos_tokens(folder, hf, whole_file))
        return replace(
            model,
            corrections=tuple(sorted(corrections.items())),
            ignored_keys=ignored,
            quantization=quantization,
        )
    except StartupError:
        raise
    except Exception as error:  # transformers' validators share no narrower base class
        raise StartupError(f"{path} is not a valid config: {' '.join(str(error).split())}") from None


def _decode_floats(value: Any) -> Any:
    """JSON has no infinity, so transformers saves one as an object, as in Nemotron's `time_step_limit`."""
    if isinstance(value, list):
        return list(map(_decode_floats, value))
    return math.inf if value == {"__float__": "Infinity"} else value


def _is_language_model(architectures: object) -> bool:
    """A classifier or a reward model is not. A model that was saved under FSDP has a prefix."""
    known = {name for family in FAMILIES.values() for name in family.architectures}
    names = architectures if isinstance(architectures, list) else [architectures]
    return all(name is None or str(name).removeprefix("FSDP") in known for name in names)


def _text_config(saved: HFConfig) -> HFConfig:
    """Of a multimodal checkpoint, only the text model is served."""
    if (text_type := MULTIMODAL.get(str(saved.get("model_type")))) is None:
        return saved
    inherited = {
        name: saved[name] for name in ("quantization_config", "tie_word_embeddings") if name in saved
    }
    text = {"model_type": text_type, **inherited, **(saved.get("text_config") or {})}
    # The multimodal class ties its head by the outer setting, and the text class by the inner one.
    return text | {"tie_word_embeddings": True} if saved.get("tie_word_embeddings") else text


def _read_settings(parsed: Any, family: Family) -> HFConfig:
    """The honoured settings that are not null, under Llama's names too."""
    per_layer = read_heads_by_type(parsed) if "per_layer_config" in family.settings else {}
    names = honoured_keys(family) - per_layer.keys() - {"per_layer_config"}
    hf = {name: value for name in names if (value := getattr(parsed, name, None)) is not None}
    return hf | per_layer | {name: hf[own_name] for name, own_name in family.aliases.items()}


def _model_config(
    model_type: str, hf: HFConfig, rope_base: float | None, eos_tokens: frozenset[int]
) -> ModelConfig:
    family = FAMILIES[model_type]
    for name in _POSITIVE:
        if name in hf:
            positive(hf, family.aliases.get(name, name))
    hf.setdefault("head_dim", hf["hidden_size"] // hf["num_attention_heads"])
    rope_configs, kinds = read_layers(family, hf, rope_base)
    query_scalar = hf.get("query_pre_attn_scalar")
    shape = ModelShape(
        **{ours: hf[name] for name, ours in _SHAPE_FIELDS.items()},
        tied=hf["tie_word_embeddings"],
        kinds=kinds,
        custom_softmax_scale=query_scalar**-0.5 if query_scalar else hf.get("attention_multiplier"),
    )

    # Granite multiplies each part's output by `residual_multiplier`. Only RMSNorms read the residual
    # stream, and they ignore its scale, so dividing the embedding and epsilon instead is equivalent.
    residual = hf.get("residual_multiplier", 1)
    embedding = math.sqrt(shape.hidden_size) if family.scaled_embedding else hf.get("embedding_multiplier", 1)
    model = ModelConfig(
        model_type,
        shape,
        rope_configs,
        activation=ACTIVATIONS[hf.get("hidden_activation") or hf["hidden_act"]],
        norm_epsilon=hf["rms_norm_eps"] / residual**2,
        norm_offset=family.norm_offset,
        attention_bias=hf.get("attention_bias", False),
        mlp_bias=hf.get("mlp_bias", False),
        embedding_scale=embedding / residual,
        logit_scale=1 / hf.get("logits_scaling", 1),
        eos_tokens=eos_tokens,
    )
    return family.configure(hf, model) if family.configure else model


def read_eos_tokens(folder: AnyPath, *configs: HFConfig) -> frozenset[int]:
    """A chat model's end-of-turn token is often named in generation_config.json alone."""
    tokens: list[Any] = []
    for source in (*configs, read_json(folder / "generation_config.json", optional=True)):
        named = source.get("eos_token_id")
        tokens += named if isinstance(named, list) else [named]
    if not all(isinstance(token, int | None) for token in tokens):
        raise StartupError(f"eos_token_id in {folder} must be token ids, not {tokens}.")
    return frozenset(token for token in tokens if token is not None)
