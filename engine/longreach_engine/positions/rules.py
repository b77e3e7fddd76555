"""The position rules: how each `--rope` choice, such as dynamic NTK, scales a checkpoint's RoPE."""

from dataclasses import replace

import numpy as np

from longreach_engine.config import EngineConfig
from longreach_engine.errors import StartupError
from longreach_engine.positions.rope_config import RopeConfig, interpolate, yarn_mscale, yarn_ramp
from longreach_engine.positions.tiers import SHORT_TIER, Tiers


def choose_tiers(config: EngineConfig, rope: RopeConfig) -> Tiers:
    if not len(rope.frequencies):  # every tier would recompute the same KV
        if config.rope not in (EngineConfig.rope, "none") or config.rope_factor:
            flag = "--rope-factor" if config.rope_factor else f"--rope {config.rope}"
            raise StartupError(
                f"This model has no RoPE, so {flag} has no use; drop it. "
                "--max-context alone raises the limit."
            )
        return Tiers(rope.window, "none", 1.0)
    match config.rope:
        case "dynamic-ntk":
            default_factor = rope.dynamic_factor or 2.0
        case "ntk" | "yarn" | "linear":
            default_factor = max(config.max_context / rope.window, 1.0) if config.max_context else 2.0
        case _:
            default_factor = 1.0
    short_limit = 0 if rope.short_frequencies is None else rope.original_window
    return Tiers(rope.window, config.rope, float(config.rope_factor or default_factor), short_limit)


def scale_for_tier(rope: RopeConfig, tiers: Tiers, tier: int) -> RopeConfig:
    frequencies, attention_factor, scale = rope.frequencies, rope.attention_factor, tiers.scale(tier)
    if tier == SHORT_TIER and rope.short_frequencies is not None:
        frequencies = rope.short_frequencies
    match tiers.rule:
        case "ntk" | "dynamic-ntk":  # frequency i of rotary width d is divided by scale ** (2i / (d - 2))
            frequencies = frequencies / scale ** np.linspace(0, 1, len(frequencies))
        case "yarn" | "dynamic-yarn":
            ramp = yarn_ramp(len(frequencies), rope.base, rope.original_window, {})
            frequencies = interpolate(frequencies, scale, ramp)
            attention_factor *= yarn_mscale(scale)
        case "linear":
            frequencies = frequencies / scale
    return replace(rope, frequencies=frequencies, attention_factor=attention_factor)
