"""Gemma 4: sliding layers, and full ones with wider heads.

The larger models use keys as values, and one has experts beside its MLP. The small ones have an embedding for
each layer, and their last layers read the KV of earlier ones.
"""

from dataclasses import replace

from longreach_engine.config import LayerKind
from longreach_engine.model.config import ModelConfig
from longreach_engine.model.families.family import Family, HFConfig, expert_counts, positive
from longreach_engine.model.layers.attention import AttentionSpec
from longreach_engine.model.layers.parallel_moe import ParallelMoESpec
from longreach_engine.moe_config import MoEConfig


def _configure(hf: HFConfig, model: ModelConfig) -> ModelConfig:
    shape, kinds = model.shape, _layer_kinds(hf, model.shape.kinds)
    if hf["hidden_size_per_layer_input"]:
        positive(hf, "hidden_size_per_layer_input")
        if (rows := hf["vocab_size_per_layer_input"]) != shape.vocab_size:
            raise ValueError(f"vocab_size_per_layer_input is {rows}; it must be {shape.vocab_size}.")
    shared_size = shape.intermediate_size * (2 if hf["use_double_wide_mlp"] else 1)
    soft_cap = positive(hf, "final_logit_softcapping") if "final_logit_softcapping" in hf else None
    return replace(model, logit_soft_cap=soft_cap).with_shape(
        kinds=kinds,
        custom_softmax_scale=1.0,
        mlp_sizes=tuple(shape.intermediate_size if kind.kv_layer is None else shared_size for kind in kinds),
        moe=_moe_config(hf) if hf["enable_moe_block"] else None,
        per_layer_input_size=hf["hidden_size_per_layer_input"],
    )


def _layer_kinds(hf: HFConfig, kinds: tuple[LayerKind, ...]) -> tuple[LayerKind, ...]:
    """A layer that shares KV reads that of the last layer of its type that has its own."""
    types, shared = hf["layer_types"], hf["num_kv_shared_layers"]
    first_shared = len(types) - shared
    owners = {layer_type: layer for layer, layer_type in enumerate(types) if layer < first_shared}
    if shared < 0 or owners.keys() != set(types):
        raise ValueError(f"num_kv_shared_layers is {shared}; it must leave KV to a layer of each type.")
    return tuple(
        replace(
            kind,
            kv_layer=owners[layer_type] if layer >= first_shared else None,
            keys_as_values=hf["attention_k_eq_v"] and layer_type == "full_attention",
        )
        for layer, (kind, layer_type) in enumerate(zip(kinds, types, strict=True))
    )


def _moe_config(hf: HFConfig) -> MoEConfig:
    return MoEConfig(
        *expert_counts(hf, "num_experts", "top_k_experts"),
        intermediate_size=positive(hf, "moe_intermediate_size"),
        layers=frozenset(range(hf["num_hidden_layers"])),
        renormalize=True,
    )


FAMILY = Family(
    "Gemma4TextConfig",
    ("Gemma4ForCausalLM", "Gemma4TextModel"),
    (
        *("hidden_activation", "attention_bias", "sliding_window", "final_logit_softcapping"),
        *("per_layer_config", "global_head_dim", "num_global_key_value_heads", "attention_k_eq_v"),
        *("num_kv_shared_layers", "use_double_wide_mlp"),
        *("hidden_size_per_layer_input", "vocab_size_per_layer_input"),
        *("enable_moe_block", "num_experts", "top_k_experts", "moe_intermediate_size"),
    ),
    AttentionSpec(qk_norm=True, value_norm=True, post_norm="post_attention_layernorm"),
    ParallelMoESpec(),
    configure=_configure,
    restricted={"use_bidirectional_attention": ("vision",), "rope_scaling": ()},
    scaled_embedding=True,
    layer_scalar=True,
)
