"""The RoPE that a checkpoint was trained with, including its own `rope_scaling`."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from longreach_engine.errors import StartupError

# [rotary width / 2] radians for each position: transformers' `inv_freq`
type Frequencies = NDArray[np.float64]
# a config's `rope_parameters`, as transformers normalizes them
type RopeParameters = Mapping[str, Any]


@dataclass(frozen=True)
class RopeConfig:
    frequencies: Frequencies
    base: float
    window: int
    original_window: int  # before the checkpoint's own scaling
    attention_factor: float = 1.0  # multiplies cos and sin
    dynamic_factor: float | None = None  # if the checkpoint itself asks for dynamic NTK
    short_frequencies: Frequencies | None = None  # LongRoPE's, for sequences within `original_window`


def interpolate(frequencies: Frequencies, factor: float, ramp: Frequencies) -> Frequencies:
    """Blend each frequency from itself, where `ramp` <= 0, to itself over `factor`, where `ramp` >= 1."""
    return np.multiply(frequencies, 1 + np.clip(ramp, 0, 1) * (1 / factor - 1), dtype=np.float64)


def yarn_ramp(pairs: int, base: float, original_window: int, parameters: RopeParameters) -> Frequencies:
    """Linear in the pair's index, as checkpoints were trained. YaRN's paper has it linear in rotations."""

    def pair_with(rotations: float) -> float:
        """The index of the pair that turns that many times over the original window."""
        return pairs * math.log(original_window / (rotations * math.tau), base)

    low, high = pair_with(parameters.get("beta_fast") or 32), pair_with(parameters.get("beta_slow") or 1)
    if parameters.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * pairs - 1)
    return (np.arange(pairs, dtype=np.float64) - low) / (high - low or 1e-3)


def yarn_mscale(factor: float, mscale: float = 1) -> float:
    return 1 + 0.1 * mscale * math.log(max(factor, 1))


def _default(unscaled: RopeConfig, parameters: RopeParameters) -> RopeConfig:
    return unscaled


def _dynamic(unscaled: RopeConfig, parameters: RopeParameters) -> RopeConfig:
    return replace(unscaled, dynamic_factor=parameters["factor"])


def _linear(unscaled: RopeConfig, parameters: RopeParameters) -> RopeConfig:
    factor = parameters["factor"]
    original_window = math.ceil(unscaled.window / factor)
    return replace(unscaled, frequencies=unscaled.frequencies / factor, original_window=original_window)


def _llama3(unscaled: RopeConfig, parameters: RopeParameters) -> RopeConfig:
    rotations = unscaled.frequencies * unscaled.original_window / math.tau
    low, high = parameters["low_freq_factor"], parameters["high_freq_factor"]
    ramp = (high - rotations) / max(high - low, 1e-9)
    return replace(unscaled, frequencies=interpolate(unscaled.frequencies, parameters["factor"], ramp))


def _yarn(unscaled: RopeConfig, parameters: RopeParameters) -> RopeConfig:
    factor = parameters["factor"] or unscaled.window / unscaled.original_window
    mscale, mscale_all_dim = parameters.get("mscale"), parameters.get("mscale_all_dim")
    if parameters.get("attention_factor") is not None:
        attention_factor = parameters["attention_factor"]
    elif mscale and mscale_all_dim:
        attention_factor = yarn_mscale(factor, mscale) / yarn_mscale(factor, mscale_all_dim)
    else:
        attention_factor = yarn_mscale(factor)
    ramp = yarn_ramp(len(unscaled.frequencies), unscaled.base, unscaled.original_window, parameters)
    return replace(
        unscaled,
        frequencies=interpolate(unscaled.frequencies, factor, ramp),
        window=max(unscaled.window, int(factor * unscaled.original_window)),
        attention_factor=attention_factor,
    )


def _longrope(unscaled: RopeConfig, parameters: RopeParameters) -> RopeConfig:
    factor = parameters.get("factor") or unscaled.window / unscaled.original_window
    attention_factor = parameters.get("attention_factor")
    if attention_factor is None:
        attention_factor = math.sqrt(1 + math.log(max(factor, 1), unscaled.original_window))
    long, short = (np.array(parameters[name], np.float64) for name in ("long_factor", "short_factor"))
    if not all(each.shape == unscaled.frequencies.shape and (each > 0).all() for each in (long, short)):
        raise StartupError(
            f"long_factor and short_factor must each be {len(unscaled.frequencies)} numbers above 0."
        )
    return replace(
        unscaled,
        frequencies=unscaled.frequencies / long,
        short_frequencies=unscaled.frequencies / short,
        attention_factor=attention_factor,
    )


def _proportional(unscaled: RopeConfig, parameters: RopeParameters) -> RopeConfig:
    """The frequencies of a whole head, of which only the highest are kept. The other pairs do not turn."""
    pairs, fraction = len(unscaled.frequencies), parameters.get("partial_rotary_factor", 1)
    if not 0 < fraction <= 1:
        raise StartupError(f"The checkpoint's partial_rotary_factor is {fraction}; it must be in (0, 1].")
    frequencies = np.where(np.arange(pairs) < int(fraction * pairs), unscaled.frequencies, 0)
    return _linear(replace(unscaled, frequencies=frequencies), {"factor": parameters.get("factor", 1)})


_COMMON = {"rope_type", "type", "rope_theta", "original_max_position_embeddings", "partial_rotary_factor"}
_YARN = {"factor", "attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"}
# For each `rope_type`: how it scales, and the parameters that it takes besides the common ones.
_ROPE_TYPES: dict[str, tuple[Callable[[RopeConfig, RopeParameters], RopeConfig], set[str]]] = {
    "default": (_default, set()),
    "dynamic": (_dynamic, {"factor"}),
    "linear": (_linear, {"factor"}),
    "llama3": (_llama3, {"factor", "low_freq_factor", "high_freq_factor"}),
    "longrope": (_longrope, {"factor", "attention_factor", "long_factor", "short_factor"}),
    "proportional": (_proportional, {"factor"}),
    "yarn": (_yarn, _YARN | {"finetuned"}),  # `finetuned` only describes the checkpoint
}


def read_rope_config(parameters: RopeParameters, head_size: int, max_positions: int) -> RopeConfig:
    rope_type = parameters["rope_type"]
    if rope_type not in _ROPE_TYPES:
        raise StartupError(
            f"RoPE type {rope_type!r} is not supported; the supported ones are {', '.join(_ROPE_TYPES)}."
        )
    scale, known = _ROPE_TYPES[rope_type]
    if unknown := {name for name, value in parameters.items() if value is not None} - known - _COMMON:
        raise StartupError(f"The RoPE setting {min(unknown)!r} is not supported with type {rope_type!r}.")
    values = {"max_position_embeddings": max_positions, **parameters}
    for name in ("max_position_embeddings", "original_max_position_embeddings", "rope_theta", "factor"):
        if values.get(name) is not None and not 0 < values[name] < math.inf:
            raise StartupError(f"The checkpoint's {name} is {values[name]}; it must be above 0.")
    fraction = 1 if rope_type == "proportional" else parameters.get("partial_rotary_factor") or 1
    width = int(head_size * fraction)
    if width % 2 or not 0 < width <= head_size:
        raise StartupError(
            f"The head size and partial_rotary_factor give RoPE {width} of {head_size} dimensions; "
            "it needs an even number that fits in a head."
        )
    base = float(parameters["rope_theta"])
    original_window = parameters.get("original_max_position_embeddings") or max_positions
    frequencies = base ** -(np.arange(0, width, 2) / width)
    return scale(RopeConfig(frequencies, base, max_positions, original_window), parameters)
