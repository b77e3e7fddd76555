"""The RoPE settings of `config.json` that transformers loses without a word."""

from typing import Any


def merge_rope_scaling(
    saved: dict[str, Any], default_theta: float | dict[str, float], rope_base: float | None
) -> tuple[dict[str, Any], dict[str, Any]]:
    """A config with `rope_scaling` made complete, and the settings that transformers would read otherwise.

    Model cards tell users to add `rope_scaling`, while transformers now saves `rope_parameters`. Given
    both, it discards the second, though only the scaling was meant to change.
    """
    scaling, parameters = saved.get("rope_scaling"), saved.get("rope_parameters")
    if not (scaling and isinstance(scaling, dict) and isinstance(parameters, dict)):
        return saved, {}
    main = parameters.get("full_attention") or parameters
    if isinstance(default_theta, dict):
        # Gemma has a RoPE for each type of layer. There transformers merges the two settings, but the
        # saved `rope_type` hides the older spelling, `type`.
        kept = {"rope_type": scaling["type"]} if "type" in scaling and "rope_type" not in scaling else {}
        fallbacks = {"rope_type": main.get("rope_type", scaling.get("type"))}
    else:
        fallbacks = {"rope_theta": default_theta, "partial_rotary_factor": 1}
        kept = {
            name: main[name]
            for name in fallbacks
            if main.get(name) is not None and scaling.get(name) is None and saved.get(name) is None
        }
    corrections = {name: value for name, value in kept.items() if value != fallbacks[name]}
    if rope_base:  # it replaces `rope_theta` in either reading
        corrections.pop("rope_theta", None)
    return saved | {"rope_scaling": scaling | kept}, corrections
