"""Which GGUF file a model's name stands for: a path, a folder, or `owner/model:QUANT` on the hub."""

import re
from collections.abc import Collection
from pathlib import Path, PurePosixPath

from longreach_engine.errors import StartupError
from longreach_engine.model.checkpoint import hub
from longreach_engine.model.checkpoint.gguf.file import SPLIT_SUFFIX, part_names

_COMPANIONS = re.compile(r"mmproj|^mtp-", re.IGNORECASE)  # these lie beside a model's own files
_MENTIONS_QUANT = re.compile(r"[-._][IT]?Q\d", re.IGNORECASE)
_QUANT = re.compile(r"(?<![^-._/])((UD-)?([IT]?Q\d|B?FP?16|FP?32|[MN][XV]FP4)\w*)\.gguf$", re.IGNORECASE)


def is_gguf(model: str) -> bool:
    """Any other checkpoint is a folder with a config, or a hub name with no colon."""
    path = Path(model).expanduser()
    if path.is_dir():
        return not (path / "config.json").exists() and bool(_models_in(path))
    return path.exists() or ":" in model or path.suffix.lower() == ".gguf"


def download_gguf(model: str) -> Path:
    """The file, or the first part of a split one."""
    path = Path(model).expanduser()
    if path.is_dir():
        first, *others = models = _models_in(path)
        if others:
            raise StartupError(f"{path} holds several GGUF files. Name one of them: {', '.join(models)}.")
        return path / first
    if path.exists():
        return path
    repository, colon, quant = model.removeprefix("hf.co/").partition(":")
    if not colon or Path(repository).expanduser().exists():
        raise StartupError(f"There is no file {model}. For one on the hub, write owner/model:Q4_K_M.")
    return hub.download_chosen(repository, lambda names: _choose(repository, quant, names))


def _models_in(folder: Path) -> list[str]:
    return _models([each.name for each in folder.glob("*.gguf")])


def _models(names: Collection[str]) -> list[str]:
    """The first part of each model."""
    own = (name for name in names if not _is_companion(PurePosixPath(name).name))
    return sorted({part_names(name)[0] for name in own if name.endswith(".gguf")})


def _is_companion(name: str) -> bool:
    """A model that was quantized with an importance matrix may say so in its name, beside its label."""
    return bool(_COMPANIONS.search(name)) or ("imatrix" in name.lower() and not _MENTIONS_QUANT.search(name))


def _label(name: str) -> str:
    """What follows the colon to choose this file."""
    found = _QUANT.search(SPLIT_SUFFIX.sub("", name))
    return found[1] if found else name


def _choose(repository: str, quant: str, names: Collection[str]) -> list[str]:
    """The parts of the one model that has this label or this name."""
    models = _models(names)
    if not models:
        raise StartupError(f"{repository} has no GGUF file. Name it without :{quant}.")
    labels = {name: _label(name).upper() for name in models}
    matches = [name for name in models if name == quant or labels[name] == quant.upper()]
    matches = matches or [name for name in models if labels[name] == f"UD-{quant.upper()}"]
    if len(matches) != 1:
        choices = ", ".join(matches or dict.fromkeys(map(_label, models)))
        found = "several files" if matches else "no file"
        raise StartupError(
            f"{repository} has {found} for {quant!r}. After the colon, write one of: {choices}."
        )
    parts = part_names(matches[0])
    if missing := [name for name in parts if name not in names]:
        raise StartupError(f"{repository} lacks {missing[0]}, a part of that split file. Choose another.")
    return parts
