"""The sampling parameters that a checkpoint recommends, in its generation_config.json."""

from typing import Any

from longreach_engine import RequestError, Sampling, StartupError
from longreach_engine.memory_path import AnyPath
from longreach_engine.system.jsonfile import read_json

_KEYS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "max_new_tokens")  # transformers'
_OUR_NAMES = {"max_new_tokens": "max_tokens"}


def read_sampling_defaults(folder: AnyPath) -> dict[str, Any]:
    path = folder / "generation_config.json"
    saved = read_json(path, optional=True)
    defaults = {_OUR_NAMES.get(key, key): saved[key] for key in _KEYS if saved.get(key) is not None}
    if saved.get("do_sample") is False:
        defaults["temperature"] = 0
    try:
        Sampling(**defaults)
    except RequestError as error:
        raise StartupError(f"{path}: {error}") from None
    return defaults
