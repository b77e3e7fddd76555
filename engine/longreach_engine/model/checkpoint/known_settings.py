"""Finding the settings of `config.json` that another runtime would act on, and that nothing here reads."""

from typing import Any

# Trainers and converters leave notes of every kind in the file, so a name must have one of these words
# to count as a setting of the arithmetic or the window.
_ARITHMETIC_WORDS = {
    *("attention", "attn", "qk", "qkv", "causal", "window", "chunk", "sliding"),
    *("rope", "mrope", "nope", "rotary", "alibi", "position", "positions", "yarn", "ntk", "logn"),
    *("scale", "scaling", "scalar", "multiplier", "clip", "softcap", "softcapping", "logit", "logits"),
}
# Such names that are known, though a family's config class may not declare them.
_KNOWN = {
    # These are read, here or by transformers.
    *("rope_theta", "rope_scaling", "rope_local_base_freq", "partial_rotary_factor"),
    *("original_max_position_embeddings", "sliding_window_pattern", "dual_chunk_attention_config"),
    # These choose a kernel or apply only in training.
    *("attn_implementation", "flash_attn", "use_flash_attn", "use_flash_attention", "flash_attention"),
    *("use_flash_attention_2", "use_memory_efficient_attention", "attn_pdrop", "output_attentions"),
    # These are left over from another family. What they stand for is checked by itself: `sliding_window`,
    # or the bias tensors.
    *("use_sliding_window", "max_window_layers", "attention_bias", "qkv_bias"),
}


def unknown_settings(saved: dict[str, Any], handled: set[str]) -> list[str]:
    """The names of those that are turned on. A leading underscore marks transformers' own bookkeeping."""
    return sorted(
        name
        for name in saved.keys() - handled - _KNOWN
        if saved[name] and not name.startswith("_") and _ARITHMETIC_WORDS.intersection(name.split("_"))
    )
