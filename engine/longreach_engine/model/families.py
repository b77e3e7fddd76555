"""The model families. A row picks the parts of a block, and its defaults are Llama's.

A row holds only what `config.json` does not say, and the keys that the family has there. Biases, sliding
windows, layers without RoPE, the experts' sizes and multipliers are read by `checkpoint/config.py`.
"""

from dataclasses import dataclass

from longreach_engine.model.layers.attention import AttentionSpec
from longreach_engine.model.layers.interface import FeedForwardSpec, MixerSpec
from longreach_engine.model.layers.mlp import MLPSpec
from longreach_engine.model.layers.moe import MoESpec

_LLAMA_ATTENTION, _LLAMA_MLP = AttentionSpec(), MLPSpec()
_LLAMA_KEYS = ("hidden_act", "attention_bias", "mlp_bias")
_QWEN_KEYS = ("hidden_act", "sliding_window", "use_sliding_window")
_EXPERT_KEYS = (
    *("num_experts", "num_local_experts", "num_experts_per_tok", "moe_intermediate_size"),
    *("norm_topk_prob", "decoder_sparse_step", "mlp_only_layers"),
)


@dataclass(frozen=True)
class Family:
    config_class: str  # its name in transformers
    architectures: tuple[str, ...]
    settings: tuple[str, ...]  # the keys of config.json that it reads, besides those of every family
    mixer: MixerSpec = _LLAMA_ATTENTION
    feed_forward: FeedForwardSpec = _LLAMA_MLP
    partial_rotary: bool = False  # whether it honours `partial_rotary_factor`
    mixed_layers: bool = True  # whether `layer_types` can exempt layers from its sliding window
    norm_offset: float = 0.0  # added to each stored norm weight
    scaled_embedding: bool = False  # whether embeddings are multiplied by sqrt(hidden size)


FAMILIES = {  # by `model_type`
    "llama": Family("LlamaConfig", ("LlamaForCausalLM", "LLaMAForCausalLM", "LlamaModel"), _LLAMA_KEYS),
    "mistral": Family(
        "MistralConfig", ("MistralForCausalLM", "MistralModel"), ("hidden_act", "sliding_window")
    ),
    "qwen2": Family(
        "Qwen2Config",
        ("Qwen2ForCausalLM", "Qwen2Model"),
        (*_QWEN_KEYS, "max_window_layers"),
        AttentionSpec(qkv_bias=True),
    ),
    "qwen3": Family(
        "Qwen3Config",
        ("Qwen3ForCausalLM", "Qwen3Model"),
        (*_QWEN_KEYS, "max_window_layers", "attention_bias"),
        AttentionSpec(qk_norm=True),
    ),
    "qwen3_moe": Family(
        "Qwen3MoeConfig",
        ("Qwen3MoeForCausalLM", "Qwen3MoeModel"),
        (*_QWEN_KEYS, *_EXPERT_KEYS, "attention_bias"),
        AttentionSpec(qk_norm=True),
        MoESpec(),
        mixed_layers=False,
    ),
    "phi3": Family(
        "Phi3Config",
        ("Phi3ForCausalLM", "Phi3Model"),
        ("hidden_act", "sliding_window"),
        AttentionSpec(fused_qkv=True),
        MLPSpec(fused_gate_up=True),
        partial_rotary=True,
        mixed_layers=False,
    ),
    "smollm3": Family(
        "SmolLM3Config",
        ("SmolLM3ForCausalLM", "SmolLM3Model"),
        (*_LLAMA_KEYS, "sliding_window", "use_sliding_window", "no_rope_layers", "no_rope_layer_interval"),
    ),
    "granite": Family(
        "GraniteConfig",
        ("GraniteForCausalLM", "GraniteModel"),
        (
            *_LLAMA_KEYS,
            "embedding_multiplier",
            "residual_multiplier",
            "attention_multiplier",
            "logits_scaling",
        ),
    ),
    "gemma3_text": Family(
        "Gemma3TextConfig",
        ("Gemma3ForCausalLM", "Gemma3TextModel"),
        (
            *("hidden_activation", "attention_bias", "query_pre_attn_scalar", "rope_local_base_freq"),
            *("sliding_window", "sliding_window_pattern", "use_bidirectional_attention"),
            *("attn_logit_softcapping", "final_logit_softcapping"),
        ),
        AttentionSpec(qk_norm=True, post_norm="post_attention_layernorm"),
        MLPSpec(pre_norm="pre_feedforward_layernorm", post_norm="post_feedforward_layernorm"),
        norm_offset=1.0,
        scaled_embedding=True,
    ),
}
