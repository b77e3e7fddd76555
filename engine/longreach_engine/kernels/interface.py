"""What a kernel backend supplies: a few fused ops, a paged KV cache, and attention over that cache.

The model hands each weight to the backend once. The backend keeps it in whatever layout suits it, and
returns the op that uses it.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Generic, Literal, NamedTuple, Protocol, TypeVar, runtime_checkable

import numpy as np
import torch
from numpy.typing import NDArray

from longreach_engine.kernels.batch import AttentionMetadata, Batch
from longreach_engine.kernels.quantized_weight import Matrix, QuantizedWeight, as_floats
from longreach_engine.kernels.recurrence import LayerState, RecurrentWeights
from longreach_engine.moe_config import MoEConfig
from longreach_engine.plan import PageStorage
from longreach_engine.positions.grouped import GroupedPositions

# [tokens, width] in a backend's own array type. The Numba backend uses NumPy, whose calls cost less.
Activations = TypeVar("Activations", torch.Tensor, NDArray[np.float32])
type TokenIds = Any  # [tokens] integers, in the same library as the backend's activations
type Op[Array] = Callable[[Array], Array]
type ResidualOp[Array] = Callable[[Array, Array], Array]  # (x, residual)

MIN_AMAX = 1e-30  # a floor on the largest magnitude that 8-bit values are scaled by, so that no scale is 0
MIN_SCORE_SUM = 1e-20  # a floor on the sum that routing weights are divided by, since sigmoids can all be 0


@dataclass(frozen=True)
class ClampedSwiGLU:
    """gpt-oss's activation: gate * sigmoid(alpha * gate) * (up + 1), with gate and |up| at most `limit`."""

    alpha: float
    limit: float


# gelu is in its tanh form, and relu2 is the square of ReLU.
type Activation = Literal["silu", "gelu", "relu2", "sigmoid"] | ClampedSwiGLU
# These activations are x * sigmoid(x * (a + b * x * x)). Here are each one's a and b.
SIGMOID_TERMS: dict[Activation, tuple[float, float]] = {
    "silu": (1.0, 0.0),
    "gelu": (1.5957691216, 0.0713548163),
}


@dataclass(frozen=True)
class LinearWeights:
    weight: Matrix
    bias: torch.Tensor | None = None

    @property
    def format(self) -> tuple[object, ...] | None:
        """None for floats."""
        return self.weight.format if isinstance(self.weight, QuantizedWeight) else None

    @staticmethod
    def stack(parts: "list[LinearWeights]") -> "LinearWeights":
        """One layer whose outputs are those of the parts, in order. They have one format."""
        weights: list[Any] = [part.weight for part in parts]
        biases = [part.bias for part in parts if part.bias is not None]
        return LinearWeights(
            QuantizedWeight.stack(weights) if parts[0].format else torch.cat(weights),
            torch.cat(biases) if biases else None,
        )

    @staticmethod
    def stack_alike(parts: "list[LinearWeights]") -> "list[LinearWeights]":
        """Stack each run of neighbours that have one format."""
        return [LinearWeights.stack(list(run)) for _, run in groupby(parts, lambda part: part.format)]

    def select(self, outputs: torch.Tensor | slice) -> "LinearWeights":
        return LinearWeights(self.weight[outputs], None if self.bias is None else self.bias[outputs])

    def dequantize(self) -> "LinearWeights":
        return LinearWeights(as_floats(self.weight), self.bias)


@dataclass(frozen=True)
class MLPWeights:
    gate: LinearWeights | None
    up: LinearWeights
    down: LinearWeights

    @property
    def format(self) -> tuple[object, ...]:
        return self.gate and self.gate.format, self.up.format, self.down.format


@dataclass(frozen=True)
class NormWeights:
    """Of an RMSNorm."""

    weight: torch.Tensor
    epsilon: float


@dataclass(frozen=True)
class RouterWeights:
    """Of a mixture of experts. `routing` in `moe.py` defines the arithmetic."""

    linear: LinearWeights  # a logit for each routed expert, and then any for the shared expert's gate
    norm: NormWeights | None = None  # of its input, if that differs from the experts' norm
    selection_bias: torch.Tensor | None = None  # [routed experts] added to the scores only to pick the top k
    expert_scales: torch.Tensor | None = None  # [routed experts] multiplies the routing weights last


@dataclass(frozen=True)
class VocabularyOps(Generic[Activations]):
    """The embedding and the LM head, which a backend builds together because they may share a weight."""

    embed: Callable[[TokenIds], Activations]
    logits: Callable[[Activations], torch.Tensor]  # the final norm and the LM head, in float32


class AttentionState(NamedTuple):
    """Attention over some of the keys, which can be merged with that over the rest."""

    out: torch.Tensor  # [..., head size]
    lse: torch.Tensor  # [..., 1] the log-sum-exp of the scores; -inf or hugely negative if no key was visible


class KVShard(NamedTuple):
    """The entries of each page table that one context-parallel rank holds: `first`, `first + step`, ..."""

    first: int = 0
    step: int = 1


UNSHARDED = KVShard()
# (layer, queries, pages from `gather_pages` or None for the cache's own) -> float32 states by row and head
type ShardAttention = Callable[[int, torch.Tensor, list[torch.Tensor] | None], AttentionState]


class Attend(Protocol[Activations]):
    def __call__(self, layer: int, queries: Activations, sinks: Activations | None = None, /) -> Activations:
        """Causal paged attention over the stored keys and values.

        sinks: [heads], from `Kernels.constant`. Each is one more score in its head's softmax, with no value.
        """


class ForwardContext(Protocol[Activations]):
    """One batch, bound to the KV cache. It is passed through the model's forward pass."""

    @property
    def tokens(self) -> TokenIds: ...

    def rotate_and_store(self, layer: int, qkv: Activations) -> Activations:
        """Apply RoPE to queries and keys, write keys and values to their slots, and return the queries.

        It applies the shape's `query_scale` too. A layer that shares KV has only queries to rotate, and only
        those of the rows that need logits.
        """

    def logits_rows(self, rows: Activations) -> Activations:
        """Select the rows that need logits."""

    @property
    def attend(self) -> Attend[Activations]: ...

    @property
    def attend_logits_rows(self) -> Attend[Activations]:
        """For the queries that `logits_rows` selects."""


@runtime_checkable
class RecurrentContext(Protocol):
    """What the context of a model with recurrent layers also has."""

    def state(self, layer: int) -> LayerState: ...


class AttentionCache(Protocol[Activations]):
    """The KV of some attention layers that are alike."""

    def bind(self, batch: Batch) -> ForwardContext[Activations]: ...


class KVCache(AttentionCache[Activations], Protocol[Activations]):
    """The pages of all layers on one rank."""

    @property
    def pages(self) -> PageStorage: ...

    @property
    def shares_prefix_reads(self) -> bool:
        """Whether decodes with a common prefix read it once between them (cascade attention)."""

    def prefault(self) -> bool:
        """Fault in a little unused KV memory while the engine is idle. Returns whether more remains."""


@runtime_checkable
class ShardableKVCache(KVCache[Activations], Protocol[Activations]):
    """What context parallelism needs. Only a cache with the uniform layout has it."""

    def shard_attention(self, metadata: AttentionMetadata, shard: KVShard) -> ShardAttention:
        """Attention over one KV shard of each sequence, to be merged with that over the other shards."""

    def gather_pages(self, layer: int, pages: np.ndarray) -> list[torch.Tensor]:
        """A contiguous copy of some of a layer's pages, renumbered from 0."""


class Kernels(Protocol[Activations]):
    flops_per_byte: int  # about how many FLOPs the device does in the time that it reads one byte

    def linear(self, weights: LinearWeights, norm: NormWeights | None) -> Op[Activations]:
        """x -> linear(norm(x))"""

    def merged_linear(self, parts: list[LinearWeights], norm: NormWeights) -> Op[Activations]:
        """x -> the outputs of each part on norm(x), side by side. The parts may differ in format."""

    def gated_linear(
        self, gate: LinearWeights | None, up: LinearWeights, norm: NormWeights | None, activation: Activation
    ) -> Op[Activations]:
        """x -> activation(gate(norm(x))) * up(norm(x)), or activation(up(norm(x))) if there is no gate.

        The two may differ in format.
        """

    def linear_add(self, weights: LinearWeights) -> ResidualOp[Activations]:
        """(x, residual) -> residual + linear(x). It may overwrite the residual."""

    def norm_add(self, norm: NormWeights) -> ResidualOp[Activations]:
        """(x, residual) -> residual + norm(x). It may overwrite the residual."""

    def qk_norm(self, norm: NormWeights) -> Op[Activations]:
        """Normalize the first heads of qkv in place. The weight is [those heads, head size]."""

    def moe(
        self,
        router: RouterWeights,
        experts: Iterator[MLPWeights],
        norm: NormWeights,
        config: MoEConfig,
        activation: Activation,
    ) -> Op[Activations]:
        """x -> the weighted sum of the experts that the router picks, on norm(x).

        `experts` has the routed ones and then the shared ones, all of one shape: this rank's shard.
        They have one `MLPWeights.format`, in which gate, up and down may differ from each other.
        """

    def recurrence(self, weights: RecurrentWeights) -> Callable[[Activations, LayerState], Activations]:
        """(projected, state) -> all of a recurrent layer between its two projections (`recurrence.py`)."""

    def gather(self, order: torch.Tensor) -> Op[Activations]:
        """x -> x[:, order]"""

    def constant(self, vector: torch.Tensor) -> Activations:
        """A copy in float32, in the backend's own memory."""

    def embedding(self, table: Matrix) -> Callable[[TokenIds], Activations]:
        """tokens -> their rows of the table"""

    def vocabulary(
        self, embedding: Matrix, head: LinearWeights | None, norm: NormWeights
    ) -> VocabularyOps[Activations]:
        """With no `head`, the embedding is tied: it is the LM head too."""

    def allocate_kv_cache(self, pages: int, grouping: GroupedPositions | None = None) -> KVCache[Activations]:
        """`grouping` is set under `--rope grouped`."""
