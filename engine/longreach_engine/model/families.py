"""The model families. A row picks the parts of a block, and its defaults are Llama's.

A row holds only what `config.json` does not say. Biases, sliding windows, layers without RoPE, the
experts' sizes and multipliers are read from that file, by `checkpoint/config.py`.
"""

from dataclasses import dataclass

from longreach_engine.model.layers.attention import AttentionSpec
from longreach_engine.model.layers.interface import FeedForwardSpec, MixerSpec
from longreach_engine.model.layers.mlp import MLPSpec
from longreach_engine.model.layers.moe import MoESpec

_LLAMA_ATTENTION, _LLAMA_MLP = AttentionSpec(), MLPSpec()


@dataclass(frozen=True)
class Family:
    config_class: str  # its name in transformers
    architectures: tuple[str, ...]
    mixer: MixerSpec = _LLAMA_ATTENTION
    feed_forward: FeedForwardSpec = _LLAMA_MLP
    partial_rotary: bool = False  # whether it honours `partial_rotary_factor`
    norm_offset: float = 0.0  # added to each stored norm weight
    scaled_embedding: bool = False  # whether embeddings are multiplied by sqrt(hidden size)


FAMILIES = {  # by `model_type`
    "llama": Family("LlamaConfig", ("LlamaForCausalLM", "LLaMAForCausalLM")),
    "mistral": Family("MistralConfig", ("MistralForCausalLM",)),
    "qwen2": Family("Qwen2Config", ("Qwen2ForCausalLM",), AttentionSpec(qkv_bias=True)),
    "qwen3": Family("Qwen3Config", ("Qwen3ForCausalLM",), AttentionSpec(qk_norm=True)),
    "qwen3_moe": Family("Qwen3MoeConfig", ("Qwen3MoeForCausalLM",), AttentionSpec(qk_norm=True), MoESpec()),
    "phi3": Family(
        "Phi3Config",
        ("Phi3ForCausalLM",),
        AttentionSpec(fused_qkv=True),
        MLPSpec(fused_gate_up=True),
        partial_rotary=True,
    ),
    "smollm3": Family("SmolLM3Config", ("SmolLM3ForCausalLM",)),
    "granite": Family("GraniteConfig", ("GraniteForCausalLM",)),
    "gemma3_text": Family(
        "Gemma3TextConfig",
        ("Gemma3ForCausalLM",),
        AttentionSpec(qk_norm=True, post_norm="post_attention_layernorm"),
        MLPSpec(pre_norm="pre_feedforward_layernorm", post_norm="post_feedforward_layernorm"),
        norm_offset=1.0,
        scaled_embedding=True,
    ),
}
