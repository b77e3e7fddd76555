"""A checkpoint's tensors under one set of names, however they were saved, read one at a time."""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
import xxhash

from longreach_engine.errors import StartupError
from longreach_engine.kernels.quantized_weight import Matrix, QuantizedWeight, as_floats
from longreach_engine.model.checkpoint.integrity import check_tensor
from longreach_engine.model.checkpoint.quantized.tensors import gather_quantized
from longreach_engine.model.checkpoint.tensor_files import StoredTensor, list_tensors
from longreach_engine.model.config import QuantizationScheme
from longreach_engine.model.weights import EMBEDDING, HEAD, QuantizedSize, Weights

_FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
# A multimodal checkpoint keeps its text model under a prefix, beside a vision tower that is not served.
_TEXT_PREFIX = re.compile(r"(?:^|(?<=^model\.))language_model\.")
# `AutoModel` saves these with no prefix.
_BASE_MODEL_PART = re.compile(r"^(?=(embed_tokens(_per_layer)?|layers|norm|per_layer_\w+)\.)")
# Nemotron's own names for the decoder, its embedding and its final norm
_NEMOTRON_NAMES = {
    re.compile(r"^backbone\."): "model.",
    re.compile(r"^(model\.)?embeddings\."): "model.embed_tokens.",
    re.compile(r"^(model\.)?norm_f\."): "model.norm.",
}
_STACKED_EXPERTS = re.compile(r"(.*\.experts)\.(gate_up_proj|up_proj|down_proj)")
# Parts that give no logits, and buffers that are computed from the config.
_IGNORED = re.compile(
    r"^(model\.)?(vision_tower|visual|audio_tower|multi_modal_projector|embed_(vision|audio)|mtp|v_head)\."
    r"|(^|\.)rotary_emb(_local)?\.|\.position_ids$"
)


def text_model_name(stored_name: str) -> str:
    """The name that a tensor would have in a text-only checkpoint with an LM head."""
    name = _TEXT_PREFIX.sub("", stored_name)
    for pattern, replacement in _NEMOTRON_NAMES.items():
        name = pattern.sub(replacement, name)
    return _BASE_MODEL_PART.sub("model.", name)


def list_checkpoint_tensors(
    paths: list[Path], scheme: QuantizationScheme | None = None
) -> dict[str, StoredTensor]:
    in_files = {text_model_name(stored.name): stored for path in paths for stored in list_tensors(path)}
    served = {name: stored for name, stored in in_files.items() if not _IGNORED.search(name)}
    by_name: dict[str, StoredTensor] = gather_quantized(served, scheme) if scheme else {**served}
    return dict(part for name in by_name for part in _unstack_experts(name, by_name))


class FileWeights(Weights):
    def __init__(self, tensors: dict[str, StoredTensor], hashed: bool = False, tied: bool = False) -> None:
        """Hashing takes time, so `digest` covers the tensors only if `hashed` is set."""
        self._digests: dict[str, str] | None = {} if hashed else None
        self._unread = dict(tensors)
        if tied and HEAD in self._unread and EMBEDDING not in self._unread:  # either may be the one saved
            self._unread[EMBEDDING] = self._unread.pop(HEAD)

    def __contains__(self, name: str) -> bool:
        return name in self._unread

    def take(self, name: str, *shape: int) -> torch.Tensor:
        return as_floats(self._take(name, shape))

    def take_matrix(self, name: str, outputs: int, inputs: int) -> Matrix:
        return self._take(name, (outputs, inputs))

    def _take(self, name: str, shape: tuple[int, ...]) -> Matrix:
        if name not in self._unread:
            raise StartupError(f"The checkpoint lacks the tensor {name}, which its config calls for.")
        stored = self._unread.pop(name)
        matrix = stored.read()
        if isinstance(matrix, QuantizedWeight):
            found, tensors = "quantized,", matrix.tensors()
        else:
            found, tensors = str(matrix.dtype), [matrix := matrix.contiguous()]
        if matrix.shape != shape or (isinstance(matrix, torch.Tensor) and matrix.dtype not in _FLOATS):
            found += f" of shape {tuple(matrix.shape)}"
            raise StartupError(f"The tensor {name} is {found}; its config calls for floats of shape {shape}.")
        for tensor in tensors:
            check_tensor(stored.name, tensor, stored.path)
        if self._digests is not None:
            coding = [matrix.code_type.name] if isinstance(matrix, QuantizedWeight) else []
            self._digests[name] = " ".join([*coding, *map(_digest, tensors)])
        return matrix

    def quantized_sizes(self) -> dict[str, QuantizedSize]:
        return {
            name: QuantizedSize(math.prod(stored.shape), stored.quantized_bytes)
            for name, stored in self._unread.items()
            if stored.quantized_bytes
        }

    def digest(self) -> str:
        return xxhash.xxh3_128_hexdigest(json.dumps(self._digests, sort_keys=True).encode())

    def check_all_taken(self) -> None:
        if unused := [name for name, each in self._unread.items() if not each.optional]:
            raise StartupError(
                f"The checkpoint has the tensor {min(unused)}, which its config does not explain."
            )


def _digest(tensor: torch.Tensor) -> str:
    content = tensor.flatten().contiguous().view(torch.uint8).numpy().data
    return f"{tensor.dtype} {xxhash.xxh3_128_hexdigest(content)}"


def _unstack_experts(name: str, by_name: dict[str, StoredTensor]) -> Iterator[tuple[str, StoredTensor]]:
    """transformers 5 can save a layer's experts as [expert, outputs, inputs], with gate above up.

    Those with stacked biases are gpt-oss's, which have a layout and a loader of their own.
    """
    stored, stacked = by_name[name], _STACKED_EXPERTS.fullmatch(name)
    if not stacked or len(stored.shape) != 3 or f"{name}_bias" in by_name:
        yield name, stored
        return
    projections = ("gate_proj", "up_proj") if stacked[2] == "gate_up_proj" else (stacked[2],)
    experts, outputs, inputs = stored.shape

    def read(expert: int, part: int) -> torch.Tensor:
        return as_floats(stored.read())[expert].chunk(len(projections))[part]

    for expert in range(experts):
        for part, projection in enumerate(projections):
            one = replace(
                stored, shape=(outputs // len(projections), inputs), read=partial(read, expert, part)
            )
            yield f"{stacked[1]}.{expert}.{projection}.weight", one
