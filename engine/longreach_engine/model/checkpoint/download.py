"""A checkpoint's files, in a folder or on the Hugging Face hub."""

from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils.tqdm import disable_progress_bars

from longreach_engine.errors import StartupError
from longreach_engine.system.jsonfile import read_json

_INDEX_FILE, _SINGLE_FILE = "model.safetensors.index.json", "model.safetensors"
_CONFIG_FILES = [
    "config.json",
    "generation_config.json",
    _INDEX_FILE,
    "tokenizer*.json",
    "special_tokens_map.json",
    "chat_template.jinja",
]


def download_config_files(model: str) -> Path:
    """The model's folder, without its weights, so that an unsupported model costs no long download."""
    folder = Path(model).expanduser()
    if folder.is_dir():
        return folder
    with disable_progress_bars():
        return _download(model, _CONFIG_FILES, revision=None)


def download_weights(model: str, folder: Path) -> list[Path]:
    names = [_SINGLE_FILE]
    if (folder / _INDEX_FILE).exists():
        names = sorted(set(read_json(folder / _INDEX_FILE).get("weight_map", {}).values()))
    paths = [folder / name for name in names]
    if not all(path.exists() for path in paths) and not Path(model).expanduser().is_dir():
        _download(model, names, revision=folder.name)  # a snapshot's folder is named after its commit
    for path in paths:
        if not path.exists():
            raise StartupError(f"{model} has no {path.name}. Longreach reads weights as safetensors only.")
    return paths


def _download(model: str, names: list[str], revision: str | None) -> Path:
    try:
        return Path(hub.snapshot_download(model, revision=revision, allow_patterns=names))
    except hub_errors.HFValidationError:
        raise StartupError(f"{model} is neither a folder nor a hub name such as owner/model.") from None
    except hub_errors.GatedRepoError:
        raise StartupError(f"{model} is gated: accept its terms on the hub, and set HF_TOKEN.") from None
    except (OSError, hub_errors.HfHubHTTPError) as error:
        raise StartupError(
            f"{model} is not a folder, and the hub did not supply it ({str(error).strip().splitlines()[0]}). "
            "Check the name and the network, and set HF_TOKEN if it is private."
        ) from None
