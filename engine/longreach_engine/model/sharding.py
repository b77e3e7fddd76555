"""Tensor parallelism: each rank has some of the heads, of the MLP's width and of the vocabulary."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor

from longreach_engine.config import ModelShape
from longreach_engine.errors import StartupError
from longreach_engine.kernels.interface import Dense, Norm, Vocabulary
from longreach_engine.ranks import Group


def shard_shape(shape: ModelShape, ranks: int) -> ModelShape:
    """What one rank computes. Its logits are gathered, so the vocabulary stays whole."""
    experts = shape.experts
    sizes = {"key-value heads": shape.kv_heads, "MLP units": shape.mlp}
    for name, size in (sizes | ({"units in an expert": experts.width} if experts else {})).items():
        if size % ranks:
            raise StartupError(
                f"--tensor-parallel {ranks} does not divide the model's {size} {name}. "
                "Choose a number that does, or use --context-parallel."
            )
    return replace(
        shape,
        heads=shape.heads // ranks,
        kv_heads=shape.kv_heads // ranks,
        mlp=shape.mlp // ranks,
        experts=experts and replace(experts, width=experts.width // ranks),
    )


def own_outputs(dense: Dense, group: Group) -> Dense:
    return dense.select(group.share(len(dense.weight)))


def own_inputs(dense: Dense, group: Group) -> Dense:
    """The ranks' results add up to the layer's, so only the first has the bias."""
    return Dense(dense.weight[:, group.share(dense.weight.shape[1])], None if group.index else dense.bias)


def joined_vocabulary(own: Vocabulary[Any], size: int, group: Group) -> Vocabulary[Any]:
    """`own` is built on this rank's share of the `size` tokens."""
    share = group.share(size)
    each = share.stop - share.start
    first = group.index * each  # before it, the share overlaps another

    def embed(tokens: Any) -> Any:
        rows = own.embed((tokens - share.start).clip(0, each - 1))
        return group.add_up(rows * ((tokens >= first) & (tokens < share.stop))[:, None])

    def logits(rows: Any) -> Tensor:
        parts = group.gather(own.logits(rows).contiguous())
        whole = parts[0].new_empty(len(rows), size)
        for index, part in enumerate(parts):
            whole[:, replace(group, index=index).share(size)] = part
        return whole

    return Vocabulary(embed, logits)


def joined_mixture(
    build: Callable[[Norm], Callable[[Any], Any]], norm: Norm, group: Group
) -> Callable[[Any], Any]:
    """A mixture adds to its input. Each rank takes a fraction of that, which the norm cannot tell apart."""
    mix = build(replace(norm, epsilon=norm.epsilon / group.size**2))
    return lambda hidden: group.add_up(mix(hidden / group.size))
