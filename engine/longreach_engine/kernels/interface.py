"""What a backend supplies. `Rows` is its own type for activations of shape [tokens, width].

A backend is handed each weight once, keeps it in whatever layout suits it, and returns the
operation that uses it.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, Literal, NamedTuple, Protocol, TypeVar

import numpy as np
import torch

from longreach_engine.config import Experts
from longreach_engine.kernels.batch import Batch, Spans
from longreach_engine.plan import PageMemory
from longreach_engine.positions.grouped import Grouping

Rows = TypeVar("Rows")
LEAST_PEAK = 1e-30  # 8-bit numbers are scaled by the largest magnitude among them, or by this
Activation = Literal["silu", "gelu"]  # gelu in its tanh form
# Either is x * sigmoid(x * (a + b * x * x)), with these a and b.
SIGMOID_TERMS = {"silu": (1.0, 0.0), "gelu": (1.5957691216, 0.0713548163)}


@dataclass(frozen=True)
class Dense:
    weight: torch.Tensor  # [outputs, inputs]
    bias: torch.Tensor | None = None
    scales: torch.Tensor | None = None  # [outputs] in float32, if the weight has 8 bits

    @staticmethod
    def stack(parts: "list[Dense]") -> "Dense":
        """One layer whose outputs are those of the parts, in order."""
        columns = zip(*(vars(part).values() for part in parts), strict=True)
        weight, *others = (None if column[0] is None else torch.cat(column) for column in columns)
        assert weight is not None
        return Dense(weight, *others)

    def select(self, outputs: torch.Tensor | slice) -> "Dense":
        others = (None if each is None else each[outputs] for each in (self.bias, self.scales))
        return Dense(self.weight[outputs], *others)


@dataclass(frozen=True)
class Mlp:
    gate: Dense
    up: Dense
    down: Dense


@dataclass(frozen=True)
class Norm:
    """An RMS norm."""

    weight: torch.Tensor
    epsilon: float


@dataclass(frozen=True)
class Vocabulary(Generic[Rows]):
    embed: Callable[[Any], Rows]  # takes `Step.tokens`
    logits: Callable[[Rows], torch.Tensor]  # the final norm and the head, in float32


class Attended(NamedTuple):
    out: torch.Tensor  # [..., head size]
    lse: torch.Tensor  # [..., 1] the log-sum-exp of the scores; -inf, or as good as, where no key was visible


class Stripe(NamedTuple):
    """The entries of a page table at `first`, `first + step` and so on."""

    first: int = 0
    step: int = 1


WHOLE = Stripe()
# (layer, queries alone, packed pages or None for the memory's own) -> float32 results by row and head
StripeAttention = Callable[[int, torch.Tensor, list[torch.Tensor] | None], Attended]


class Step(Protocol[Rows]):
    """A batch, bound to the KV memory."""

    @property
    def tokens(self) -> Any: ...

    def store(self, layer: int, qkv: Rows) -> Rows:
        """Rotate queries and keys, write keys and values to their slots, and return the queries."""

    def wanted(self, rows: Rows) -> Rows:
        """The rows that need logits."""

    @property
    def attend(self) -> Callable[[int, Rows], Rows]:
        """(layer, queries) -> causal attention over the stored keys and values."""

    @property
    def attend_wanted(self) -> Callable[[int, Rows], Rows]:
        """The same, for the wanted rows alone."""


class KVMemory(Protocol[Rows]):
    @property
    def pages(self) -> PageMemory: ...

    @property
    def shares_reads(self) -> bool:
        """Whether decodes on one prefix read it together."""

    def bind(self, batch: Batch) -> Step[Rows]: ...

    def stripe_attention(self, spans: Spans, stripe: Stripe) -> StripeAttention:
        """Attention over part of each sequence, to be merged with that over the rest."""

    def pack(self, layer: int, pages: np.ndarray) -> list[torch.Tensor]:
        """A copy of some pages of a layer, which are then numbered from 0."""

    def prepare(self) -> bool:
        """Use an idle moment to make later steps quicker. Returns whether there is more to do."""


class Kernels(Protocol[Rows]):
    balance: int  # about how many operations the device does in the time that it reads a byte

    def projection(self, dense: Dense, norm: Norm | None) -> Callable[[Rows], Rows]:
        """x -> dense(norm(x))"""

    def gated_projection(
        self, gate: Dense, up: Dense, norm: Norm, activation: Activation
    ) -> Callable[[Rows], Rows]:
        """x -> activation(gate(norm(x))) * up(norm(x))"""

    def residual_projection(self, dense: Dense) -> Callable[[Rows, Rows], Rows]:
        """(x, residual) -> residual + dense(x), which may overwrite the residual"""

    def residual_norm(self, norm: Norm) -> Callable[[Rows, Rows], Rows]:
        """(x, residual) -> residual + norm(x), which may overwrite the residual"""

    def head_norm(self, norm: Norm) -> Callable[[Rows], Rows]:
        """Norm a row's first heads in place, each by itself. The weight is [those heads, head size]."""

    def mixture(
        self, router: Dense, mlps: Iterator[Mlp], norm: Norm, experts: Experts, activation: Activation
    ) -> Callable[[Rows], Rows]:
        """x -> x + the weighted sum of the MLPs that the router picks, on norm(x). It may overwrite x."""

    def vocabulary(self, embedding: torch.Tensor, head: Dense | None, norm: Norm) -> Vocabulary[Rows]:
        """With no `head`, the embedding serves as both."""

    def kv_memory(self, pages: int, grouping: Grouping | None = None) -> KVMemory[Rows]:
        """Set aside pages for every layer."""
