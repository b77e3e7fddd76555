"""The RoPE settings of `config.json` that transformers loses or ignores without a word."""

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


def plain_attention_window(saved: dict[str, Any], max_positions: int) -> int | None:
    """The trained length, if `max_positions` counts on dual chunk attention to go past it."""
    dual_chunk = saved.get("dual_chunk_attention_config")
    if not dual_chunk:
        return None
    lengths = dual_chunk if isinstance(dual_chunk, dict) else {}
    window = lengths.get("original_max_position_embeddings", lengths.get("chunk_size"))
    if type(window) is not int or window <= 0:
        raise ValueError(
            f"dual_chunk_attention_config is {dual_chunk!r}. "
            "Give it an original_max_position_embeddings above 0: the length that the model was trained for."
        )
    return window if window < max_positions else None
