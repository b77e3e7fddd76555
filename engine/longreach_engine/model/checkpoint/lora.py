"""Merging a LoRA adapter into each weight as that weight is loaded."""

import logging
import math
from dataclasses import dataclass

import xxhash
from torch import Tensor
from torch.nn import functional

from longreach_engine.config import ModelShape
from longreach_engine.errors import StartupError
from longreach_engine.kernels.quantized_weight import Matrix
from longreach_engine.model.checkpoint.adapter import Adapter
from longreach_engine.model.checkpoint.added_tokens import trained_rows_name
from longreach_engine.model.weights import EMBEDDING, HEAD, QuantizedSize, Shapes, Weights

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _LowRankUpdate:
    """The names of one module's LoRA tensors, and how they are applied."""

    a: str
    b: str
    magnitudes: str | None  # DoRA's
    rank: int
    scale: float
    transposed: bool  # an embedding is stored as [inputs, outputs]


def _find_update(adapter: Adapter, weight: str) -> _LowRankUpdate | None:
    module = weight.removesuffix(".weight")
    transposed = f"{module}.lora_embedding_A" in adapter.tensors
    a, b = (f"{module}.lora_embedding_{x}" if transposed else f"{module}.lora_{x}.weight" for x in "AB")
    if a not in adapter.tensors:
        return None
    rank = int(adapter.module_option(module, "r", "rank_pattern"))
    if rank < 1:
        raise StartupError(f"The adapter's r is {rank}; it must be at least 1.")
    alpha = adapter.module_option(module, "lora_alpha", "alpha_pattern")
    scale = alpha / (math.sqrt(rank) if adapter.options.get("use_rslora") else rank)
    magnitudes = f"{module}.lora_magnitude_vector" if adapter.options.get("use_dora") else None
    return _LowRankUpdate(a, b, magnitudes, rank, scale, transposed)


def check_adapter_fits(adapter: Adapter, model: Shapes) -> None:
    """`model` has the shape of each weight of the adapted model, so none has to be downloaded."""
    needed: Shapes = {}
    for name, shape in model.items():
        if name in adapter.tensors:
            needed[name] = shape
        if tokens := adapter.vocabulary.trained_tokens.get(name):
            needed[trained_rows_name(name)] = (len(tokens), shape[1])
        if len(shape) == 2 and (update := _find_update(adapter, name)):
            outputs, inputs = reversed(shape) if update.transposed else shape
            needed |= {update.b: (outputs, update.rank), update.a: (update.rank, inputs)}
            if update.magnitudes:
                needed[update.magnitudes] = (outputs,)
    advice = "Serve it with the model that it was trained on."
    for name, shape in needed.items():
        tensor = adapter.tensors.get(name)
        if tensor is None or tensor.shape != shape:
            found = "is missing" if tensor is None else f"has the shape {tuple(tensor.shape)}"
            raise StartupError(f"The adapter's {name} {found}; this model needs {shape}. {advice}")
    if unused := adapter.tensors.keys() - needed.keys():
        raise StartupError(f"The adapter has the tensor {min(unused)}, which this model cannot use. {advice}")


class AdaptedWeights(Weights):
    """A base model's `Weights`, with an adapter merged in that has passed `check_adapter_fits`.

    The digest hashes the adapter's tensors in the order that the model's parts take them. It names entries
    in the disk cache, so a part that changed that order would lose users' entries. A test pins it.
    """

    def __init__(self, base: Weights, adapter: Adapter, base_shape: ModelShape) -> None:
        self._base, self._adapter, self._base_shape = base, adapter, base_shape
        self._head_is_embedding = base_shape.tied and HEAD not in base
        self._base_embedding: Tensor | None = None
        self._digest = xxhash.xxh3_128(
            (adapter.extension.cache_key if adapter.extension else "None").encode()
        )
        self._unused = set(adapter.tensors)
        quantized = base.quantized_sizes()
        self._kept_quantized = {name: size for name, size in quantized.items() if not self._changes(name)}
        if widened := len(quantized) - len(self._kept_quantized):
            logger.warning(
                "Widening the %d quantized matrices that the adapter changes. --quantize rounds them again.",
                widened,
            )

    def __contains__(self, name: str) -> bool:
        return name in self._base

    def take(self, name: str, *shape: int) -> Tensor:
        weight = self._take_vocabulary(name) if name in (EMBEDDING, HEAD) else self._base.take(name, *shape)
        if name in self._adapter.tensors:  # the adapter replaces it whole
            weight = self._take_from_adapter(name)
        elif len(weight) != shape[0]:  # a resized vocabulary, whose new rows are all trained tokens
            weight = functional.pad(weight, (0, 0, 0, shape[0] - len(weight)))
        if tokens := self._adapter.vocabulary.trained_tokens.get(name):
            self._digest.update(repr(tokens).encode())
            weight = weight.float().clone()
            weight[tokens] = self._take_from_adapter(trained_rows_name(name))
        if not (update := _find_update(self._adapter, name)):
            return weight
        return (
            self._merge(weight.T, update).T.contiguous() if update.transposed else self._merge(weight, update)
        )

    def take_matrix(self, name: str, outputs: int, inputs: int) -> Matrix:
        """A merged matrix is no longer on its quantized grid, so only the others stay quantized."""
        if name in self._kept_quantized:
            return self._base.take_matrix(name, outputs, inputs)
        return self.take(name, outputs, inputs)

    def quantized_sizes(self) -> dict[str, QuantizedSize]:
        return self._kept_quantized

    def check_all_taken(self) -> None:
        self._base.check_all_taken()
        if self._unused:  # such as a layer's stacked experts, which a quantized checkpoint has one by one
            raise StartupError(
                f"The adapter's {min(self._unused)} cannot be merged into this quantized checkpoint. "
                "Serve it with the unquantized model."
            )

    def digest(self) -> str:
        return f"{self._base.digest()} {self._digest.hexdigest()}"

    def _changes(self, name: str) -> bool:
        if name in (EMBEDDING, HEAD):  # a change to one can untie them
            return self._adapter.changes(EMBEDDING) or self._adapter.changes(HEAD)
        return name in self._adapter.tensors or bool(_find_update(self._adapter, name))

    def _merge(self, weight: Tensor, update: _LowRankUpdate) -> Tensor:
        lora_b, lora_a = self._take_from_adapter(update.b), self._take_from_adapter(update.a)
        self._digest.update(repr(update.scale).encode())
        merged = weight.float().add(lora_b @ lora_a, alpha=update.scale)
        if update.magnitudes:
            merged *= (self._take_from_adapter(update.magnitudes) / merged.norm(dim=1))[:, None]
        return merged

    def _take_vocabulary(self, name: str) -> Tensor:
        """The base model's embedding or head, at its own size."""
        if name == HEAD and self._head_is_embedding:
            assert self._base_embedding is not None, "the embedding is read before the head"
            return self._base_embedding
        weight = self._base.take(name, self._base_shape.vocab_size, self._base_shape.hidden_size)
        if name == EMBEDDING:
            self._base_embedding = weight
        return weight

    def _take_from_adapter(self, name: str) -> Tensor:
        tensor = self._adapter.tensors[name].float().contiguous()
        self._unused.discard(name)
        self._digest.update(name.encode())
        self._digest.update(tensor.numpy().data)
        return tensor
