"""Reading a checkpoint's `config.json`, and refusing settings that the decoder does not implement."""

import math
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import numpy as np
import transformers

from longreach_engine.config import FULL_ATTENTION, LayerKind, ModelShape
from longreach_engine.errors import StartupError
from longreach_engine.model.checkpoint.known_settings import (
    ACTIVATIONS,
    honoured_keys,
    ignored_keys,
    unsupported_keys,
)
from longreach_engine.model.checkpoint.rope_settings import merge_rope_scaling, plain_attention_window
from longreach_engine.model.config import ModelConfig
from longreach_engine.model.families import FAMILIES, Family
from longreach_engine.moe_config import MoEConfig
from longreach_engine.positions.rope_config import RopeConfig, read_rope_config
from longreach_engine.system.jsonfile import read_json

HFConfig = dict[str, Any]  # settings under transformers' names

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


def read_model_config(folder: Path, rope_base: float | None = None) -> ModelConfig:
    path = folder / "config.json"
    whole_file = read_json(path)
    saved = _text_config(whole_file)
    model_type = str(saved.get("model_type"))
    if model_type not in FAMILIES:
        raise StartupError(
            f"{path} has model_type = {saved.get('model_type')!r}, which is not supported. "
            f"Longreach runs {', '.join(FAMILIES)} and gemma3."
        )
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
        names = honoured_keys(family)
        hf = {name: value for name in names if (value := getattr(parsed, name, None)) is not None}
        if window := plain_attention_window(saved, hf["max_position_embeddings"]):
            hf["plain_attention_window"] = corrections["window"] = window
        model = _model_config(model_type, hf, rope_base, read_eos_tokens(folder, hf, whole_file))
        return replace(model, corrections=tuple(sorted(corrections.items())), ignored_keys=ignored)
    except StartupError:
        raise
    except Exception as error:  # transformers' validators share no narrower base class
        raise StartupError(f"{path} is not a valid config: {' '.join(str(error).split())}") from None


def _is_language_model(architectures: object) -> bool:
    """A classifier or a reward model is not. A model that was saved under FSDP has a prefix."""
    known = {name for family in FAMILIES.values() for name in family.architectures}
    names = architectures if isinstance(architectures, list) else [architectures]
    return all(name is None or str(name).removeprefix("FSDP") in known for name in names)


def _text_config(saved: HFConfig) -> HFConfig:
    """Of a multimodal checkpoint, only the text model is served."""
    if saved.get("model_type") != "gemma3":
        return saved
    inherited = (
        {"quantization_config": saved["quantization_config"]} if "quantization_config" in saved else {}
    )
    return {"model_type": "gemma3_text", **inherited, **(saved.get("text_config") or {})}


def _model_config(
    model_type: str, hf: HFConfig, rope_base: float | None, eos_tokens: frozenset[int]
) -> ModelConfig:
    family = FAMILIES[model_type]
    for name in _POSITIVE:
        if not 0 < hf.get(name, 1) < math.inf:
            raise ValueError(f"{name} is {hf[name]}; it must be above 0.")
    hf.setdefault("head_dim", hf["hidden_size"] // hf["num_attention_heads"])
    rope_configs, kinds = _attention_layers(family, hf, rope_base)
    query_scalar = hf.get("query_pre_attn_scalar")
    shape = ModelShape(
        **{ours: hf[name] for name, ours in _SHAPE_FIELDS.items()},
        tied=hf["tie_word_embeddings"],
        kinds=kinds,
        moe=_moe_config(hf),
        custom_softmax_scale=query_scalar**-0.5 if query_scalar else hf.get("attention_multiplier"),
    )
    if shape.heads % shape.kv_heads:
        raise ValueError(f"{shape.heads} heads do not divide among {shape.kv_heads} key-value heads.")

    # Granite multiplies each part's output by `residual_multiplier`. Only RMSNorms read the residual
    # stream, and they ignore its scale, so dividing the embedding and epsilon instead is equivalent.
    residual = hf.get("residual_multiplier", 1)
    embedding = math.sqrt(shape.hidden_size) if family.scaled_embedding else hf.get("embedding_multiplier", 1)
    return ModelConfig(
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


def _attention_layers(
    family: Family, hf: HFConfig, rope_base: float | None
) -> tuple[list[RopeConfig], tuple[LayerKind, ...]]:
    """The main RoPE config and at most one other, and each layer's sliding window and RoPE config."""
    layers, rope = hf["num_hidden_layers"], hf["rope_parameters"]

    def read(parameters: HFConfig) -> RopeConfig:
        if parameters.get("partial_rotary_factor") not in (None, 1) and not family.partial_rotary:
            raise StartupError("The RoPE setting 'partial_rotary_factor' is not supported in this family.")
        as_saved = read_rope_config(parameters, hf["head_dim"], hf["max_position_embeddings"])
        if "plain_attention_window" not in hf:
            return as_saved
        # Only the windows shrink. The frequencies stay those of transformers.
        plain = read_rope_config(parameters, hf["head_dim"], hf["plain_attention_window"])
        return replace(as_saved, window=plain.window, original_window=plain.original_window)

    slides = _sliding_layers(family, hf)
    main = read(rope.get("full_attention", rope) | ({"rope_theta": rope_base} if rope_base else {}))
    if "sliding_attention" in rope:
        other, uses_other = read(rope["sliding_attention"]), slides
    else:  # NoPE layers. In `no_rope_layers`, 1 means that a layer does use RoPE.
        other = replace(main, frequencies=np.zeros(0))
        uses_other = [not uses_rope for uses_rope in hf.get("no_rope_layers", [1] * layers)]
    sliding_window = min(hf.get("sliding_window", FULL_ATTENTION), FULL_ATTENTION)
    kinds = tuple(
        LayerKind(sliding_window if slides[layer] else FULL_ATTENTION, rope=int(uses_other[layer]))
        for layer in range(layers)
    )
    return [main, other] if any(uses_other) else [main], kinds


def _sliding_layers(family: Family, hf: HFConfig) -> list[bool]:
    sliding_window = hf.get("sliding_window", 0)
    default = "sliding_attention" if sliding_window else "full_attention"
    layer_types = hf.get("layer_types", [default] * hf["num_hidden_layers"])
    allowed = {"full_attention", default} if family.mixed_layers else {default}
    if unknown := set(layer_types) - allowed:
        raise ValueError(
            f"layer_types has {min(unknown)!r}, which is not supported "
            f"with sliding_window = {sliding_window}."
        )
    return [layer_type == "sliding_attention" for layer_type in layer_types]


def _moe_config(hf: HFConfig) -> MoEConfig | None:
    if not (count := hf.get("num_experts")):
        return None
    step, top_k = hf["decoder_sparse_step"], hf["num_experts_per_tok"]
    if top_k > count:
        raise ValueError(f"num_experts_per_tok is {top_k}, but there are {count} experts.")
    layers = frozenset(range(step - 1, hf["num_hidden_layers"], step)) - set(hf["mlp_only_layers"])
    return MoEConfig(count, top_k, hf["moe_intermediate_size"], layers, hf["norm_topk_prob"])


def read_eos_tokens(folder: Path, *configs: HFConfig) -> frozenset[int]:
    """A chat model's end-of-turn token is often named in generation_config.json alone."""
    tokens: list[Any] = []
    for source in (*configs, read_json(folder / "generation_config.json", optional=True)):
        named = source.get("eos_token_id")
        tokens += named if isinstance(named, list) else [named]
    if not all(isinstance(token, int | None) for token in tokens):
        raise StartupError(f"eos_token_id in {folder} must be token ids, not {tokens}.")
    return frozenset(token for token in tokens if token is not None)
