"""Reading a checkpoint's JSON files."""

import json
from typing import Any

from longreach_engine.errors import StartupError
from longreach_engine.memory_path import AnyPath


def read_json(path: AnyPath, optional: bool = False) -> dict[str, Any]:
    if optional and not path.exists():
        return {}
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error.strerror}. Check the model's folder.") from None
    except ValueError as error:
        raise StartupError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(content, dict):
        raise StartupError(f"{path} does not hold a JSON object.")
    return content
