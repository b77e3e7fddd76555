"""The server's part of a checkpoint: its tokenizer, chat template and sampling defaults.

The engine names their folders before it fetches the weights, so a bad file costs no long download.
"""

from dataclasses import dataclass
from itertools import count
from typing import Any

from longreach_engine import StartupError
from longreach_engine.config import CheckpointInfo
from longreach_engine.memory_path import AnyPath
from longreach_engine.system.jsonfile import read_json
from longreach_server.chat.templates.template import ChatTemplate, read_template_sources
from longreach_server.sampling_defaults import read_sampling_defaults
from longreach_server.settings import ServerSettings
from longreach_server.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class TextConfig:
    tokenizer: Tokenizer
    template: ChatTemplate
    sampling_defaults: dict[str, Any]


def read_text_config(checkpoint: CheckpointInfo, settings: ServerSettings) -> TextConfig:
    tokenizer = _read_tokenizer(checkpoint, settings.model)
    candidates = (read_template_sources(folder, settings.chat_template) for folder in checkpoint.folders)
    sources = next(filter(None, candidates), {})
    template = ChatTemplate(sources, tokenizer, settings.template_date)
    _check_tokenizer_fits(tokenizer, "".join(sources.values()), checkpoint)
    defaults = read_sampling_defaults(checkpoint.folder_with("generation_config.json"))
    return TextConfig(tokenizer, template, defaults)


def _read_tokenizer(checkpoint: CheckpointInfo, model: str) -> Tokenizer:
    folder, first = checkpoint.folder_with("tokenizer.json"), checkpoint.folders[0]
    remedy = "Write one there with transformers' AutoTokenizer and save_pretrained."
    if not (folder / "tokenizer.json").exists():
        raise StartupError(f"{model} has no tokenizer.json, which serving text needs. {remedy}")
    try:
        tokenizer = Tokenizer(folder)
    except (LookupError, TypeError) as error:
        raise StartupError(f"The tokenizer in {folder} cannot be used ({error!r}). {remedy}") from None
    if folder != first and (lost := [each for each in _added_tokens(first) if tokenizer.id_of(each) is None]):
        raise StartupError(f"{first} adds the token {lost[0]!r}, but has no tokenizer.json. {remedy}")
    return tokenizer


def _added_tokens(folder: AnyPath) -> list[str]:
    """A tokenizer that is saved without a tokenizer.json lists them here."""
    return list(read_json(folder / "added_tokens.json", optional=True))


def _check_tokenizer_fits(tokenizer: Tokenizer, template: str, checkpoint: CheckpointInfo) -> None:
    """Spare added tokens are allowed, such as padding or an image's, since no prompt needs them."""
    size = checkpoint.vocabulary
    ends = [tokenizer.named_tokens.get(name) for name in ("bos_token", "eos_token")]
    spare = {
        token
        for spelling, token in tokenizer.added_ids.items()
        if spelling not in ends and spelling not in template
    }
    needed = {token for token in tokenizer.added_ids.values() if token >= size} - spare
    first_beyond = min(needed, default=next(token for token in count(size) if token not in spare))
    if (spelling := tokenizer.spelling_of(first_beyond)) is not None:
        raise StartupError(
            f"The tokenizer in {checkpoint.folder_with('tokenizer.json')} gives {spelling!r} the id "
            f"{first_beyond}, but the model has {size} tokens. Use the tokenizer that it was trained with."
        )
