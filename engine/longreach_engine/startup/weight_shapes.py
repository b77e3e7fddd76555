"""Listing a model's weights from its config alone, by building its blocks on tensors with no storage."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from longreach_engine.model.config import ModelConfig
from longreach_engine.model.decoder import load_blocks
from longreach_engine.model.loader import WeightLoader
from longreach_engine.model.weights import EMBEDDING, FINAL_NORM, HEAD, Shapes, Weights


@dataclass(frozen=True)
class _RecordingWeights(Weights):
    shapes: Shapes

    def __contains__(self, name: str) -> bool:
        return name in self.shapes

    def take(self, name: str, *shape: int) -> torch.Tensor:
        self.shapes[name] = shape
        return torch.empty(shape, device="meta")

    def check_all_taken(self) -> None:
        """A tensor exists only once it is taken."""

    def digest(self) -> str:
        return ""


class _NoKernels:
    def __getattr__(self, name: str) -> Callable[..., None]:
        def build_op(*arguments: object) -> None:
            for argument in arguments:
                if isinstance(argument, Iterator):  # experts are read only as they are iterated over
                    list(argument)

        return build_op


def weight_shapes(model: ModelConfig) -> Shapes:
    shape = model.shape
    vocabulary = (shape.vocab_size, shape.hidden_size)
    weights = _RecordingWeights(
        {EMBEDDING: vocabulary, HEAD: vocabulary, f"{FINAL_NORM}.weight": (shape.hidden_size,)}
    )
    kernels: Any = _NoKernels()
    list(load_blocks(WeightLoader(model, weights, kernels)))
    return weights.shapes
