"""Reading each layer's mixer, sliding window, heads and RoPE from a checkpoint's settings."""

from dataclasses import replace
from typing import Any

import numpy as np

from longreach_engine.config import FULL_ATTENTION, LayerKind
from longreach_engine.errors import StartupError
from longreach_engine.model.families.family import Family, HFConfig, positive
from longreach_engine.positions.rope_config import RopeConfig, read_rope_config

_FULL, _SLIDING = "full_attention", "sliding_attention"
_HEAD_KEYS = ("num_key_value_heads", "head_dim")


def read_heads_by_type(parsed: Any) -> HFConfig:
    """The settings of a config with a `per_layer_config`. The model's own heads are the widest."""
    for overrides in parsed.to_dict().get("per_layer_config", {}).values():
        if unknown := overrides.keys() - set(_HEAD_KEYS):
            raise ValueError(f"per_layer_config sets {min(unknown)}, which is not supported.")
    by_type: dict[str, HFConfig] = {}
    for layer, layer_type in enumerate(parsed.layer_types):
        heads = {name: getattr(parsed.per_layer_config[layer], name) for name in _HEAD_KEYS}
        if by_type.setdefault(layer_type, heads) != heads:
            raise ValueError(f"per_layer_config gives the {layer_type} layers different heads.")
    return {"heads_by_type": by_type, **max(by_type.values(), key=lambda heads: heads["head_dim"])}


def read_layers(
    family: Family, hf: HFConfig, rope_base: float | None
) -> tuple[list[RopeConfig], tuple[LayerKind, ...]]:
    """The main RoPE config and at most one other, and each layer's kind."""
    types, rope = _layer_types(family, hf), hf.get("rope_parameters", {})
    heads = {each: hf.get("heads_by_type", {}).get(each, hf) for each in (_FULL, _SLIDING)}
    for own in heads.values():
        if hf["num_attention_heads"] % (kv_heads := positive(own, "num_key_value_heads")):
            raise ValueError(
                f"{hf['num_attention_heads']} heads do not divide among {kv_heads} key-value heads."
            )

    if family.has_rope:
        parameters = rope.get(_FULL, rope) | ({"rope_theta": rope_base} if rope_base else {})
        main = _read_rope(family, hf, parameters, positive(heads[_FULL], "head_dim"))
    elif rope_base:
        raise StartupError("This model has no RoPE, so --rope-base has no use; drop it.")
    else:
        window = positive(hf, "max_position_embeddings")
        main = RopeConfig(np.zeros(0), base=0, window=window, original_window=window)
    if family.has_rope and _SLIDING in rope:
        other = _read_rope(family, hf, rope[_SLIDING], positive(heads[_SLIDING], "head_dim"))
        uses_other = [each == _SLIDING for each in types]
    else:  # NoPE layers. In `no_rope_layers`, 1 means that a layer does use RoPE.
        other = replace(main, frequencies=np.zeros(0))
        uses_other = [not uses_rope for uses_rope in hf.get("no_rope_layers", [1] * len(types))]

    def kind(layer: int) -> LayerKind:
        if types[layer] in family.other_layers:
            return LayerKind(mixer=family.other_layers[types[layer]])
        own, slides = heads[types[layer]], types[layer] == _SLIDING
        kv_heads, head_size = (None if own[name] == hf[name] else own[name] for name in _HEAD_KEYS)
        sliding_window = min(hf["sliding_window"], FULL_ATTENTION) if slides else FULL_ATTENTION
        return LayerKind(sliding_window, int(uses_other[layer]), kv_heads=kv_heads, head_size=head_size)

    return [main, other] if any(uses_other) else [main], tuple(map(kind, range(hf["num_hidden_layers"])))


def _read_rope(family: Family, hf: HFConfig, parameters: HFConfig, head_size: int) -> RopeConfig:
    is_partial = parameters.get("partial_rotary_factor") not in (None, 1)
    if is_partial and not family.partial_rotary and parameters["rope_type"] != "proportional":
        raise StartupError("The RoPE setting 'partial_rotary_factor' is not supported in this family.")
    parameters = {name: value for name, value in parameters.items() if name not in family.rope_settings}
    as_saved = read_rope_config(parameters, head_size, hf["max_position_embeddings"])
    if "plain_attention_window" not in hf:
        return as_saved
    # Only the windows shrink. The frequencies stay those of transformers.
    plain = read_rope_config(parameters, head_size, hf["plain_attention_window"])
    return replace(as_saved, window=plain.window, original_window=plain.original_window)


def _layer_types(family: Family, hf: HFConfig) -> list[str]:
    sliding_window = hf.get("sliding_window", 0)
    default = _SLIDING if sliding_window else _FULL
    layer_types: list[str] = hf.get("layer_types", [default] * hf["num_hidden_layers"])
    attention = {_FULL, default} if family.mixed_layers else {default}
    if unknown := set(layer_types) - attention - family.other_layers.keys():
        raise ValueError(
            f"layer_types has {min(unknown)!r}, which is not supported "
            f"with sliding_window = {sliding_window}."
        )
    if attention.isdisjoint(layer_types):
        raise ValueError("layer_types has no attention layer, and such a model is not supported.")
    return layer_types
