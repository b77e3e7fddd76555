"""The keys of `config.json`. Each one that transformers reads is honoured, restricted or inert.

A test holds these lists against transformers. A family's own keys are in its `Family`.
"""

from collections.abc import Mapping
from typing import Any

from longreach_engine.kernels.interface import Activation
from longreach_engine.model.families.family import Family

_GATE_ACTIVATIONS: dict[str, Activation] = {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu"}
ACTIVATIONS: dict[str, Activation] = {**_GATE_ACTIVATIONS, "relu2": "relu2"}

_HONOURED = {
    *("model_type", "architectures", "transformers_weights", "eos_token_id", "tie_word_embeddings"),
    *("num_hidden_layers", "hidden_size", "intermediate_size", "vocab_size", "rms_norm_eps"),
    *("num_attention_heads", "num_key_value_heads", "head_dim", "layer_types", "max_position_embeddings"),
    *("rope_parameters", "rope_scaling", "rope_theta", "partial_rotary_factor"),
    *("original_max_position_embeddings", "dual_chunk_attention_config", "quantization_config"),
}
# These change the arithmetic, unless they are null or have one of the values here.
_RESTRICTED: dict[str, tuple[object, ...]] = {
    "is_causal": (True,),
    "is_encoder_decoder": (False,),
    "per_layer_config": ({},),
    "configuration_files": (),
    # transformers' KV cache acts on these in every family.
    **dict.fromkeys(("sliding_window", "attention_chunk_size", "kv_sharing_modes"), ()),
    **dict.fromkeys(("text_config", "decoder", "generator"), ()),
}
# The same, for keys that only some families have.
_RESTRICTED_IN_FAMILY: dict[str, tuple[object, ...]] = {
    "hidden_act": tuple(_GATE_ACTIVATIONS),
    "hidden_activation": tuple(_GATE_ACTIVATIONS),
}
INERT = {
    # Bookkeeping. The tokenizer supplies the tokens, and `--dtype` the type.
    *("transformers_version", "name_or_path", "auto_map", "dtype", "torch_dtype", "bos_token_id"),
    *("is_llama_config", "transformers.js_config"),  # for nanotron, and for the JavaScript library
    # Training
    *("attention_dropout", "embd_pdrop", "resid_pdrop", "initializer_range", "router_aux_loss_coef"),
    *("gradient_checkpointing", "pretraining_tp", "pad_token_id"),
    # How transformers computes a result, and what it returns
    *("attn_implementation", "experts_implementation", "fusion_config", "chunk_size_feed_forward"),
    *("use_cache", "return_dict", "output_attentions", "output_hidden_states", "output_router_logits"),
    "number_of_conv_states",
    # Other kinds of model
    *("id2label", "label2id", "num_labels", "problem_type"),
    *("num_heads", "mlp_layer_types", "mtp_layer_types"),
    *("vision_aspect_ratio", "vision_feature_layer", "vision_feature_select_strategy"),
}
# transformers does not read these, and at these values they ask for nothing.
_OFF = {"rope_interleaved": False}


def honoured_keys(family: Family) -> set[str]:
    return _HONOURED.union(family.settings)


def known_keys(family: Family) -> set[str]:
    return honoured_keys(family).union(_RESTRICTED, INERT, family.restricted, family.inert)


def unsupported_keys(saved: Mapping[str, Any], family: Family, defaults: Mapping[str, Any]) -> list[str]:
    """`defaults` has the fields of transformers' config class. A later release may add some."""
    new_keys = defaults.keys() - known_keys(family)
    allowed: dict[str, tuple[object, ...]] = {name: (defaults[name],) for name in new_keys}
    allowed |= {name: values for name, values in _RESTRICTED.items() if name not in family.settings}
    allowed |= {name: values for name, values in _RESTRICTED_IN_FAMILY.items() if name in family.settings}
    allowed |= family.restricted
    return sorted(name for name, values in allowed.items() if saved.get(name) not in (None, *values))


def ignored_keys(saved: Mapping[str, Any], family: Family, defaults: Mapping[str, Any]) -> list[str]:
    """Those that transformers does not read either. A leading underscore marks its own bookkeeping."""
    unknown = saved.keys() - known_keys(family) - defaults.keys()
    return sorted(
        name for name in unknown if saved[name] not in (None, _OFF.get(name)) and not name.startswith("_")
    )
