"""Which files make up a checkpoint or an adapter, in a folder or on the Hugging Face hub."""

from pathlib import Path

from huggingface_hub.utils.tqdm import disable_progress_bars

from longreach_engine.errors import StartupError
from longreach_engine.model.checkpoint import hub
from longreach_engine.model.checkpoint.quantized.scheme import MODELOPT_CONFIG
from longreach_engine.positions.extension import RECORD
from longreach_engine.system.jsonfile import read_json

ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
LONGLORA_WEIGHTS = "trainable_params.bin"  # LongLoRA's releases keep their embeddings and norms here
# In transformers' order. Saving a model whole can leave an earlier save's index behind.
_MODEL_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_TEXT_FILES = (
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)


def download_config_files(model: str) -> Path:
    """The model's folder, without its weights, so that an unsupported model costs no long download."""
    with disable_progress_bars():
        return _folder_with(model, "config.json", (*_TEXT_FILES, "adapter_config.json", MODELOPT_CONFIG))


def download_adapter(adapter: str) -> Path:
    folder = _folder_with(
        adapter, "adapter_config.json", (*_TEXT_FILES, *ADAPTER_WEIGHTS, LONGLORA_WEIGHTS, RECORD)
    )
    if not _is_local(adapter):
        hub.mark_complete(folder)
    return folder


def download_weights(model: str, folder: Path) -> list[Path]:
    """The files that transformers would read: those that the config names, or one file, or else shards."""
    choices = _named_in_config(folder) or _MODEL_WEIGHTS
    if _is_local(model):
        return _find_weights(model, folder, choices)
    try:
        files = _find_weights(model, folder, choices)
    except StartupError:
        commit = hub.list_commit(model, sha=folder.name)
        if chosen := next((name for name in choices if name in commit.sizes), None):
            commit.download([chosen])
            commit.download(_tensor_files(folder, chosen))
        files = _find_weights(model, folder, choices)
    hub.mark_complete(folder)
    return files


def _is_local(source: str) -> bool:
    return Path(source).expanduser().is_dir()


def _folder_with(source: str, main_file: str, others: tuple[str, ...]) -> Path:
    if not _is_local(source):
        return hub.download_latest(source, main_file, others)
    folder = Path(source).expanduser()
    if not (folder / main_file).exists():
        raise hub.missing_main_file(source, main_file, [path.name for path in folder.glob("*.json")])
    return folder


def _find_weights(model: str, folder: Path, choices: tuple[str, ...]) -> list[Path]:
    chosen = next((name for name in choices if (folder / name).exists()), None)
    if not chosen:
        raise StartupError(f"{model} has no weights: it needs {' or '.join(choices)}.")
    names = _tensor_files(folder, chosen)
    for name in names:
        if not (folder / name).exists():
            raise StartupError(f"{model} has no {name}, which {chosen} lists. Download or copy it again.")
    return [folder / name for name in names]


def _named_in_config(folder: Path) -> tuple[str, ...]:
    path = folder / "config.json"
    name = read_json(path).get("transformers_weights")
    if name is None:
        return ()
    if not (_is_inside_folder(name) and name.endswith((".safetensors", ".safetensors.index.json"))):
        raise StartupError(
            f"{path} has transformers_weights = {name!r}. Name a safetensors file or index in its folder."
        )
    return (name,)


def _tensor_files(folder: Path, name: str) -> list[str]:
    """The file itself, or the shards that it lists if it is an index."""
    if not name.endswith(".json"):
        return [name]
    weight_map = read_json(folder / name).get("weight_map")
    if not (isinstance(weight_map, dict) and weight_map and all(map(_is_inside_folder, weight_map.values()))):
        raise StartupError(f"{folder / name} needs a weight_map from tensors to files in its folder.")
    return sorted(set(weight_map.values()))


def _is_inside_folder(name: object) -> bool:
    return isinstance(name, str) and not Path(name).is_absolute() and ".." not in Path(name).parts
