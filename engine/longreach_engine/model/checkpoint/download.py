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


def check_tokenizer_files(model: str, folder: Path) -> None:
    if not (folder / "tokenizer.json").exists():
        raise StartupError(
            f"{model} has no tokenizer.json, which serving text needs. Copy it from the base model, or write "
            "it with transformers' AutoTokenizer and save_pretrained, and serve the folder that has it."
        )
    for name in ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"):
        read_json(folder / name, optional=True)


def download_weights(model: str, folder: Path) -> list[Path]:
    """The files that transformers would read: those that the config names, or one file, or else shards."""
    name = _named_in_config(folder) or _default_weights(model, folder)
    [path] = _require(model, folder, [name])
    return _require(model, folder, _shard_names(path)) if name.endswith(".json") else [path]


def _named_in_config(folder: Path) -> str | None:
    path = folder / "config.json"
    name = read_json(path).get("transformers_weights")
    if name is None:
        return None
    is_safetensors = isinstance(name, str) and name.endswith((".safetensors", ".safetensors.index.json"))
    if not is_safetensors or Path(name).is_absolute() or ".." in Path(name).parts:
        raise StartupError(
            f"{path} has transformers_weights = {name!r}. Name a safetensors file or index in its folder."
        )
    return str(name)


def _default_weights(model: str, folder: Path) -> str:
    """Saving a model whole can leave an earlier save's index behind, so the single file comes first."""
    if not (folder / _INDEX_FILE).exists():
        return _SINGLE_FILE
    try:
        _fetch_missing(model, folder, [_SINGLE_FILE])
    except StartupError:  # shards that are already cached need no hub
        if not all((folder / name).exists() for name in _shard_names(folder / _INDEX_FILE)):
            raise
    return _SINGLE_FILE if (folder / _SINGLE_FILE).exists() else _INDEX_FILE


def _shard_names(index: Path) -> list[str]:
    return sorted(set(read_json(index).get("weight_map", {}).values()))


def _require(model: str, folder: Path, names: list[str]) -> list[Path]:
    _fetch_missing(model, folder, names)
    for name in names:
        if not (folder / name).exists():
            raise StartupError(f"{model} has no {name}. Longreach reads weights as safetensors only.")
    return [folder / name for name in names]


def _fetch_missing(model: str, folder: Path, names: list[str]) -> None:
    if not all((folder / name).exists() for name in names) and not Path(model).expanduser().is_dir():
        _download(model, names, revision=folder.name)  # a snapshot's folder is named after its commit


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
