"""The rotary embedding that a checkpoint was trained with."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from longreach_engine.errors import StartupError

Frequencies = NDArray[np.float64]  # [head size / 2] radians for each position
Settings = Mapping[str, Any]


@dataclass(frozen=True)
class Rotary:
    frequencies: Frequencies
    window: int
    amplitude: float = 1.0  # multiplies cos and sin
    dynamic_factor: float | None = None  # if the checkpoint itself asks for dynamic NTK


def _plain(frequencies: Frequencies, window: int, settings: Settings) -> Rotary:
    return Rotary(frequencies, window)


def _dynamic(frequencies: Frequencies, window: int, settings: Settings) -> Rotary:
    return Rotary(frequencies, window, dynamic_factor=settings["factor"])


def _linear(frequencies: Frequencies, window: int, settings: Settings) -> Rotary:
    return Rotary(frequencies / settings["factor"], window)


def _interpolate(frequencies: Frequencies, factor: float, share: Frequencies) -> Frequencies:
    """Move each frequency toward frequency / factor, by its share clipped to [0, 1]."""
    return np.multiply(frequencies, 1 + np.clip(share, 0, 1) * (1 / factor - 1), dtype=np.float64)


def _llama3(frequencies: Frequencies, window: int, settings: Settings) -> Rotary:
    turns = frequencies * settings["original_max_position_embeddings"] / math.tau
    few, many = settings["low_freq_factor"], settings["high_freq_factor"]
    share = (many - turns) / max(many - few, 1e-9)
    return Rotary(_interpolate(frequencies, settings["factor"], share), window)


def _yarn(frequencies: Frequencies, window: int, settings: Settings) -> Rotary:
    original, pairs = settings["original_max_position_embeddings"], len(frequencies)
    factor = settings["factor"] or window / original

    def pair_that_makes(turns: float) -> float:
        return pairs * math.log(original / (turns * math.tau), settings["rope_theta"])

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    # Checkpoints were trained with a ramp over the pair's index, not over its number of turns.
    first, last = (
        pair_that_makes(settings.get("beta_fast") or 32),
        pair_that_makes(settings.get("beta_slow") or 1),
    )
    if settings.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    share = (np.arange(pairs, dtype=np.float64) - first) / (last - first or 1e-3)

    amplitude = settings.get("attention_factor")
    if amplitude is None:
        above, below = settings.get("mscale"), settings.get("mscale_all_dim")
        amplitude = gain(above) / gain(below) if above and below else gain(1)
    return Rotary(_interpolate(frequencies, factor, share), max(window, int(factor * original)), amplitude)


_COMMON = {"rope_type", "type", "rope_theta", "original_max_position_embeddings", "partial_rotary_factor"}
_YARN = {"factor", "attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"}
_TYPES: dict[str, tuple[Callable[[Frequencies, int, Settings], Rotary], set[str]]] = {
    "default": (_plain, set()),
    "dynamic": (_dynamic, {"factor"}),
    "linear": (_linear, {"factor"}),
    "llama3": (_llama3, {"factor", "low_freq_factor", "high_freq_factor"}),
    "yarn": (_yarn, _YARN | {"finetuned"}),  # `finetuned` only describes the checkpoint
}


def read_rotary(settings: Settings, head_size: int, max_positions: int) -> Rotary:
    """`settings` is a config's `rope_parameters`, as transformers normalises them."""
    kind = settings["rope_type"]
    if kind not in _TYPES:
        raise StartupError(
            f"RoPE type {kind!r} is not supported; the supported ones are {', '.join(_TYPES)}."
        )
    build, known = _TYPES[kind]
    unknown = {name for name, value in settings.items() if value is not None} - known - _COMMON
    if settings.get("partial_rotary_factor") not in (None, 1):
        unknown.add("partial_rotary_factor")
    if unknown:
        raise StartupError(f"The RoPE setting {min(unknown)!r} is not supported with type {kind!r}.")
    numbers = {"max_position_embeddings": max_positions, **settings}
    for name in ("max_position_embeddings", "original_max_position_embeddings", "rope_theta", "factor"):
        if numbers.get(name) is not None and not 0 < numbers[name] < math.inf:
            raise StartupError(f"The checkpoint's {name} is {numbers[name]}; it must be above 0.")
    frequencies = float(settings["rope_theta"]) ** -(np.arange(0, head_size, 2) / head_size)
    return build(frequencies, max_positions, settings)
