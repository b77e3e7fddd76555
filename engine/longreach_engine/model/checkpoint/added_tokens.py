"""How an adapter changes the vocabulary: resized embeddings, and PEFT's `trainable_token_indices`."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from longreach_engine.config import ModelShape
from longreach_engine.errors import StartupError
from longreach_engine.model.weights import EMBEDDING, HEAD


@dataclass(frozen=True)
class Vocabulary:
    size: int
    trained_tokens: dict[str, list[int]]  # for the embedding and the head: the rows that the adapter replaces


def trained_rows_name(weight: str) -> str:
    """Despite PEFT's name for it, this tensor holds whole rows and not differences."""
    return weight.removesuffix("weight") + "trainable_tokens_delta"


def read_vocabulary(
    options: dict[str, Any], tensors: dict[str, Tensor], base: ModelShape
) -> tuple[Vocabulary, dict[str, Tensor]]:
    """Also returns the tensors, with those that a tied embedding and head share under both names."""
    tensors, trained = dict(tensors), _trained_tokens(options.get("trainable_token_indices"))
    if base.tied and EMBEDDING in trained and HEAD not in trained:
        trained[HEAD] = trained[EMBEDDING]
    if base.tied and HEAD in trained and trained_rows_name(EMBEDDING) in tensors:
        tensors.setdefault(trained_rows_name(HEAD), tensors[trained_rows_name(EMBEDDING)])

    saved = [name for name in (EMBEDDING, HEAD) if name in tensors and tensors[name].ndim]
    last_trained = max((token for tokens in trained.values() for token in tokens), default=0)
    size = len(tensors[saved[0]]) if saved else max(base.vocab_size, last_trained + 1)
    if last_trained >= size:
        raise StartupError(f"The adapter's trainable_token_indices has {last_trained}, of {size} tokens.")
    if base.tied and size > base.vocab_size and saved and not _is_trained_whole(saved[0], options):
        for name in (EMBEDDING, HEAD):
            tensors.setdefault(name, tensors[saved[0]])
    for name in (EMBEDDING, HEAD):
        supplied = {token for token in trained.get(name, ()) if token >= base.vocab_size}
        if name not in tensors and len(supplied) < size - base.vocab_size:
            raise StartupError(
                f"The adapter has {size} tokens and the model {base.vocab_size}, but it lacks the new rows "
                f"of {name}. Save it with save_embedding_layers=True, or serve it with its own base model."
            )
    return Vocabulary(size, trained), tensors


def _is_trained_whole(weight: str, options: dict[str, Any]) -> bool:
    """PEFT trains a copy of such a module, which is then no longer tied."""
    return weight.removesuffix(".weight").endswith(tuple(map(str, options.get("modules_to_save") or ())))


def _trained_tokens(option: Any) -> dict[str, list[int]]:
    """The option is a list for the embedding, or has a list for each module."""
    by_module = option if isinstance(option, dict) else {"embed_tokens": option} if option else {}
    trained = {}
    for module, tokens in by_module.items():
        module_name = module.rpartition(".")[2]
        weight = next((name for name in (EMBEDDING, HEAD) if name.endswith(f"{module_name}.weight")), None)
        are_ids = isinstance(tokens, list) and all(type(token) is int and token >= 0 for token in tokens)
        if not (weight and are_ids):
            raise StartupError(
                "The adapter's trainable_token_indices must list token ids for embed_tokens or lm_head."
            )
        trained[weight] = tokens
    return trained
