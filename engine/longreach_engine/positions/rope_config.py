"""The rotary embedding that a checkpoint was trained with."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from longreach_engine.errors import StartupError

Frequencies = NDArray[np.float64]  # [rotary width / 2] radians for each position
Settings = Mapping[str, Any]


@dataclass(frozen=True)
class RopeConfig:
    frequencies: Frequencies
    base: float
    window: int
    original: int  # the window before the checkpoint's own scaling
    attention_factor: float = 1.0  # multiplies cos and sin
    dynamic_factor: float | None = None  # if the checkpoint itself asks for dynamic NTK
    short_frequencies: Frequencies | None = None  # for sequences within `original`, if they differ


def interpolate(frequencies: Frequencies, factor: float, share: Frequencies) -> Frequencies:
    """Move each frequency toward frequency / factor, by its share clipped to [0, 1]."""
    return np.multiply(frequencies, 1 + np.clip(share, 0, 1) * (1 / factor - 1), dtype=np.float64)


def yarn_ramp(pairs: int, base: float, original: int, settings: Settings) -> Frequencies:
    """Checkpoints were trained with a ramp over the pair's index, not over its number of turns."""
    turns = settings.get("beta_fast") or 32, settings.get("beta_slow") or 1
    first, last = (pairs * math.log(original / (count * math.tau), base) for count in turns)
    if settings.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    return (np.arange(pairs, dtype=np.float64) - first) / (last - first or 1e-3)


def yarn_mscale(factor: float, weight: float = 1) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def _plain(plain: RopeConfig, settings: Settings) -> RopeConfig:
    return plain


def _dynamic(plain: RopeConfig, settings: Settings) -> RopeConfig:
    return replace(plain, dynamic_factor=settings["factor"])


def _linear(plain: RopeConfig, settings: Settings) -> RopeConfig:
    factor = settings["factor"]
    return replace(plain, frequencies=plain.frequencies / factor, original=math.ceil(plain.window / factor))


def _llama3(plain: RopeConfig, settings: Settings) -> RopeConfig:
    turns = plain.frequencies * plain.original / math.tau
    few, many = settings["low_freq_factor"], settings["high_freq_factor"]
    share = (many - turns) / max(many - few, 1e-9)
    return replace(plain, frequencies=interpolate(plain.frequencies, settings["factor"], share))


def _yarn(plain: RopeConfig, settings: Settings) -> RopeConfig:
    factor, attention_factor = (
        settings["factor"] or plain.window / plain.original,
        settings.get("attention_factor"),
    )
    if attention_factor is None:
        above, below = settings.get("mscale"), settings.get("mscale_all_dim")
        attention_factor = (
            yarn_mscale(factor, above) / yarn_mscale(factor, below)
            if above and below
            else yarn_mscale(factor)
        )
    ramp = yarn_ramp(len(plain.frequencies), plain.base, plain.original, settings)
    window = max(plain.window, int(factor * plain.original))
    return replace(
        plain,
        frequencies=interpolate(plain.frequencies, factor, ramp),
        window=window,
        attention_factor=attention_factor,
    )


def _longrope(plain: RopeConfig, settings: Settings) -> RopeConfig:
    factor = settings.get("factor") or plain.window / plain.original
    attention_factor = settings.get("attention_factor")
    if attention_factor is None:
        attention_factor = math.sqrt(1 + math.log(max(factor, 1), plain.original))
    long, short = (np.array(settings[name], np.float64) for name in ("long_factor", "short_factor"))
    if not all(each.shape == plain.frequencies.shape and (each > 0).all() for each in (long, short)):
        raise StartupError(
            f"long_factor and short_factor must each be {len(plain.frequencies)} numbers above 0."
        )
    return replace(
        plain,
        frequencies=plain.frequencies / long,
        short_frequencies=plain.frequencies / short,
        attention_factor=attention_factor,
    )


_COMMON = {"rope_type", "type", "rope_theta", "original_max_position_embeddings", "partial_rotary_factor"}
_YARN = {"factor", "attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"}
_TYPES: dict[str, tuple[Callable[[RopeConfig, Settings], RopeConfig], set[str]]] = {
    "default": (_plain, set()),
    "dynamic": (_dynamic, {"factor"}),
    "linear": (_linear, {"factor"}),
    "llama3": (_llama3, {"factor", "low_freq_factor", "high_freq_factor"}),
    "longrope": (_longrope, {"factor", "attention_factor", "long_factor", "short_factor"}),
    "yarn": (_yarn, _YARN | {"finetuned"}),  # `finetuned` only describes the checkpoint
}


def read_rope_config(settings: Settings, head_size: int, max_positions: int) -> RopeConfig:
    """`settings` is a config's `rope_parameters`, as transformers normalises them."""
    kind = settings["rope_type"]
    if kind not in _TYPES:
        raise StartupError(
            f"RoPE type {kind!r} is not supported; the supported ones are {', '.join(_TYPES)}."
        )
    build, known = _TYPES[kind]
    if unknown := {name for name, value in settings.items() if value is not None} - known - _COMMON:
        raise StartupError(f"The RoPE setting {min(unknown)!r} is not supported with type {kind!r}.")
    numbers = {"max_position_embeddings": max_positions, **settings}
    for name in ("max_position_embeddings", "original_max_position_embeddings", "rope_theta", "factor"):
        if numbers.get(name) is not None and not 0 < numbers[name] < math.inf:
            raise StartupError(f"The checkpoint's {name} is {numbers[name]}; it must be above 0.")
    width, base = int(head_size * (settings.get("partial_rotary_factor") or 1)), float(settings["rope_theta"])
    if width % 2 or not 0 < width <= head_size:
        raise StartupError(
            f"RoPE turns pairs, but the head size and partial_rotary_factor give it {width} of {head_size}."
        )
    original = settings.get("original_max_position_embeddings") or max_positions
    return build(
        RopeConfig(base ** -(np.arange(0, width, 2) / width), base, max_positions, original), settings
    )
