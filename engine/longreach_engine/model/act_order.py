"""GPTQ's act-order on any backend: a matrix's columns stay sorted by group, and its input is gathered.

RMSNorm does not depend on the order of its inputs, so the gather can come before a fused norm.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Generic

import torch
from torch import Tensor

from longreach_engine.kernels.interface import (
    Activation,
    Activations,
    Kernels,
    LinearWeights,
    MLPWeights,
    NormWeights,
    Op,
    ResidualOp,
    RouterWeights,
    TokenIds,
    VocabularyOps,
)
from longreach_engine.kernels.quantized_weight import Matrix, QuantizedWeight, as_floats


@dataclass(frozen=True)
class ActOrderKernels(Generic[Activations]):
    """`Kernels` that never hand an `input_order` to the backend. Where no one gather serves, they widen."""

    backend: Kernels[Activations]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.backend, name)

    def linear(self, weights: LinearWeights, norm: NormWeights | None) -> Op[Activations]:
        return self._build([weights], norm, lambda parts, norm: self.backend.linear(parts[0], norm))

    def merged_linear(self, parts: list[LinearWeights], norm: NormWeights) -> Op[Activations]:
        return self._build(parts, norm, self.backend.merged_linear)

    def gated_linear(
        self, gate: LinearWeights | None, up: LinearWeights, norm: NormWeights | None, activation: Activation
    ) -> Op[Activations]:
        def build(parts: list[LinearWeights], norm: NormWeights | None) -> Op[Activations]:
            return self.backend.gated_linear(gate and parts[0], parts[-1], norm, activation)

        return self._build([gate, up] if gate else [up], norm, build)

    def linear_add(self, weights: LinearWeights) -> ResidualOp[Activations]:
        return self._build([weights], None, lambda parts, _: self.backend.linear_add(parts[0]))

    def moe(self, router: RouterWeights, experts: Iterator[MLPWeights], *rest: Any) -> Op[Activations]:
        """Each expert has an order of its own, and they all read one input."""
        widened = (
            MLPWeights(each.gate and each.gate.dequantize(), each.up.dequantize(), each.down.dequantize())
            for each in experts
        )
        return self.backend.moe(router, widened, *rest)

    def embedding(self, table: Matrix) -> Callable[[TokenIds], Activations]:
        return self.backend.embedding(_in_order(table))

    def vocabulary(
        self, embedding: Matrix, head: LinearWeights | None, norm: NormWeights
    ) -> VocabularyOps[Activations]:
        if head is None or (order := _order(head.weight)) is None:
            return self.backend.vocabulary(_in_order(embedding), head, norm)
        ops = self.backend.vocabulary(_in_order(embedding), _sorted(head), _reorder(norm, order))
        gather = self.backend.gather(order)
        return VocabularyOps(ops.embed, lambda x: ops.logits(gather(x)))

    def _build(
        self, parts: list[LinearWeights], norm: NormWeights | None, build: Callable[..., Callable[..., Any]]
    ) -> Callable[..., Activations]:
        """Projections of one input have one order, since the quantizer sorts by that input's size."""
        order, *others = [_order(part.weight) for part in parts if part.format] or [None]
        if order is None or not all(each is not None and torch.equal(each, order) for each in others):
            return build([replace(part, weight=_in_order(part.weight)) for part in parts], norm)
        parts = [
            _sorted(part) if part.format else replace(part, weight=as_floats(part.weight)[:, order])
            for part in parts
        ]
        op, gather = build(parts, norm and _reorder(norm, order)), self.backend.gather(order)
        return lambda x, *residual: op(gather(x), *residual)


def _order(matrix: Matrix) -> Tensor | None:
    return matrix.input_order if isinstance(matrix, QuantizedWeight) else None


def _in_order(matrix: Matrix) -> Matrix:
    return matrix if _order(matrix) is None else as_floats(matrix)


def _sorted(linear: LinearWeights) -> LinearWeights:
    assert isinstance(linear.weight, QuantizedWeight)
    return replace(linear, weight=replace(linear.weight, input_order=None))


def _reorder(norm: NormWeights, order: Tensor) -> NormWeights:
    return replace(norm, weight=norm.weight[order])
