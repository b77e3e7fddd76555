"""The sampling settings that a checkpoint recommends."""

from pathlib import Path
from typing import Any

from longreach_engine import RequestError, Sampling, StartupError
from longreach_engine.system.jsonfile import read_json

_NAMES = {name: name for name in ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")}


def read_defaults(folder: Path) -> dict[str, Any]:
    path = folder / "generation_config.json"
    saved = read_json(path, optional=True)
    names = _NAMES | {"max_new_tokens": "max_tokens"}
    defaults = {ours: saved[name] for name, ours in names.items() if saved.get(name) is not None}
    if saved.get("do_sample") is False:
        defaults["temperature"] = 0
    try:
        Sampling(**defaults)
    except RequestError as error:
        raise StartupError(f"{path}: {error}") from None
    return defaults
