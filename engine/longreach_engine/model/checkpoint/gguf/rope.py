"""A GGUF file's RoPE settings, as transformers' `rope_parameters`."""

import math
from typing import Any

import numpy as np

from longreach_engine.errors import StartupError
from longreach_engine.model.checkpoint.gguf.settings import Settings
from longreach_engine.positions.rope_config import read_rope_config

# These hold a divisor for each frequency.
DIVISORS, _LONG, _SHORT = "rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight"
ROPE_TENSORS = (DIVISORS, _LONG, _SHORT)
DEFAULT_BASE = 10_000.0


def rope_parameters(settings: Settings, head_size: int) -> dict[str, Any]:
    width = settings.get("rope.dimension_count", head_size)
    rope = {"rope_type": "default", "rope_theta": settings.get("rope.freq_base", DEFAULT_BASE)}
    if width != head_size:
        rope["partial_rotary_factor"] = width / head_size
    rope |= _scaling(settings)
    if settings.has(DIVISORS):
        return _explain_divisors(settings, rope, head_size)
    return rope


def _scaling(settings: Settings) -> dict[str, Any]:
    original = settings.present(original_max_position_embeddings="rope.scaling.original_context_length")
    factor = settings.get("rope.scaling.factor") or settings.get("rope.scale_linear")
    scaling = settings.get("rope.scaling.type", "linear" if factor else "none")
    if settings.has(_LONG):
        return {
            "rope_type": "longrope",
            "long_factor": settings.floats(_LONG).tolist(),
            "short_factor": settings.floats(_SHORT).tolist(),
            **settings.present(attention_factor="rope.scaling.attn_factor"),
            **original,
        }
    if settings.get("rope.scaling.attn_factor", 1) != 1:
        raise settings.unsupported("rope.scaling.attn_factor")
    if scaling == "yarn":
        optional = settings.present(
            attention_factor="rope.scaling.yarn_attn_factor",
            beta_fast="rope.scaling.yarn_beta_fast",
            beta_slow="rope.scaling.yarn_beta_slow",
            truncate="rope.scaling.yarn_truncate",
            mscale_all_dim="rope.scaling.yarn_log_multiplier",
        )
        return {"rope_type": "yarn", "factor": factor, "mscale": 1.0, **original, **optional}
    if scaling not in ("linear", "none"):
        raise settings.unsupported("rope.scaling.type")
    return {"rope_type": "linear", "factor": factor} if scaling == "linear" and factor else {}


def _explain_divisors(settings: Settings, rope: dict[str, Any], head_size: int) -> dict[str, Any]:
    """Llama 3's scaling and Gemma 4's are stored only as their results. Extension needs their parameters."""
    divisors, window = settings.floats(DIVISORS), settings["context_length"]
    plain = read_rope_config(rope, head_size, window).frequencies
    factor = round(float(divisors.max()), 4)
    on_ramp = (divisors > 1.001) & (divisors < factor * 0.999)  # the others may have been rounded
    if factor > 1e20:  # such a pair does not turn
        rope = rope | {"rope_type": "proportional", "partial_rotary_factor": float((divisors == 1).mean())}
    elif on_ramp.sum() > 1:
        # The share of a frequency that is kept is linear in its rotations over the original window.
        kept = (factor / divisors[on_ramp] - 1) / (factor - 1)
        slope, intercept = np.polyfit(plain[on_ramp] / math.tau, kept, deg=1)
        rope = rope | {
            "rope_type": "llama3",
            "factor": factor,
            "low_freq_factor": 1.0,
            "high_freq_factor": round(1 - 1 / intercept, 4),
            "original_max_position_embeddings": round(-slope / intercept),
        }
    explained = read_rope_config(rope, head_size, window).frequencies
    if not np.allclose(explained, plain / divisors, rtol=1e-4, atol=1e-20):
        raise StartupError(f"The tensor {DIVISORS} in {settings.file.path} scales RoPE in an unknown way.")
    return rope
