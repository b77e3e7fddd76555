"""What each `--rope` rule does to the rotary embedding that a checkpoint was trained with."""

from dataclasses import replace

import numpy as np

from longreach_engine.config import EngineConfig
from longreach_engine.positions.rope_config import RopeConfig, interpolate, yarn_mscale, yarn_ramp
from longreach_engine.positions.tiers import SHORT, Tiers


def choose_tiers(config: EngineConfig, rotary: RopeConfig) -> Tiers:
    match config.rope:
        case "dynamic-ntk":
            factor = rotary.dynamic_factor or 2.0
        case "ntk" | "yarn" | "linear":
            factor = max(config.max_context / rotary.window, 1.0) if config.max_context else 2.0
        case _:
            factor = 1.0
    short = 0 if rotary.short_frequencies is None else rotary.original
    return Tiers(rotary.window, config.rope, float(config.rope_factor or factor), short)


def scale_for_tier(rotary: RopeConfig, tiers: Tiers, tier: int) -> RopeConfig:
    frequencies, attention_factor, scale = rotary.frequencies, rotary.attention_factor, tiers.scale(tier)
    if tier == SHORT and rotary.short_frequencies is not None:
        frequencies = rotary.short_frequencies
    match tiers.rule:
        case "ntk" | "dynamic-ntk":  # frequency i of width d is divided by scale ** (2i / (d - 2))
            frequencies = frequencies / scale ** np.linspace(0, 1, len(frequencies))
        case "yarn" | "dynamic-yarn":
            ramp = yarn_ramp(len(frequencies), rotary.base, rotary.original, {})
            frequencies, attention_factor = (
                interpolate(frequencies, scale, ramp),
                attention_factor * yarn_mscale(scale),
            )
        case "linear":
            frequencies = frequencies / scale
    return replace(rotary, frequencies=frequencies, attention_factor=attention_factor)
