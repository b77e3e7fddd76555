"""Undoing what llama.cpp's converter does to a tensor, so that it is as transformers has it."""

import math
import re
from dataclasses import replace

import torch
from torch import Tensor

from longreach_engine.config import RecurrentShape
from longreach_engine.kernels.quantized_weight import GroupValues, Matrix, as_floats
from longreach_engine.model.config import ModelConfig

_ROTATED = re.compile(r"\.self_attn\.[qk]_proj\.")
_RECURRENT_VECTORS = re.compile(r"\.(A_log|D|mixer\.norm\.weight)$")  # may be stored with two axes


def restore(name: str, stored: Matrix, model: ModelConfig, interleaved_rope: bool) -> Matrix:
    """`name` is transformers'."""
    if interleaved_rope and _ROTATED.search(name):
        return stored[_transposed(len(stored), model.shape.head_size, columns=2)]
    if _RECURRENT_VECTORS.search(name):
        stored = as_floats(stored).flatten()
    if ".linear_attn." in name:
        assert model.shape.recurrent
        stored = _group_value_heads(name.split(".")[4], stored, model.shape.recurrent)
    elif name.endswith("norm.weight") and model.norm_offset:
        return as_floats(stored).float() - model.norm_offset
    if name.endswith(".A_log"):
        return as_floats(stored).float().neg().log()
    if name.endswith(".conv1d.weight"):
        return as_floats(stored)[:, None]
    if name.endswith(".shared_expert_gate.weight"):
        return as_floats(stored).reshape(1, -1)
    return stored


def _transposed(count: int, block: int, columns: int, run: int = 1) -> Tensor:
    """Indices that transpose each block, as a matrix of `columns` whose elements are runs of indices."""
    return torch.arange(count).reshape(-1, block // run // columns, columns, run).transpose(1, 2).flatten()


def _group_value_heads(module: str, stored: Matrix, shape: RecurrentShape) -> Matrix:
    """The file cycles through the key heads. transformers has each one's value heads together."""
    if shape.heads == shape.key_heads or module == "norm":
        return stored
    run = 1 if module in ("in_proj_a", "in_proj_b", "A_log", "dt_bias") else shape.value_size
    order = _transposed(shape.heads * run, shape.heads * run, shape.key_heads, run)
    if module == "out_proj":
        return _reorder_inputs(stored, order, run)
    first = len(stored) - len(order)  # queries and keys come before the values
    return stored[torch.cat([torch.arange(first), first + order])]


def _reorder_inputs(matrix: Matrix, order: Tensor, run: int) -> Matrix:
    """`order` moves whole runs of inputs. A group that is longer than a run is split, which is exact."""
    if matrix.shape[1] != len(order):
        raise ValueError(f"a recurrent layer has {matrix.shape[1]} outputs for heads of {len(order)}")
    if isinstance(matrix, Tensor):
        return matrix[:, order]

    def reorder(values: GroupValues) -> GroupValues:
        sizes = ((level, len(order) // level.shape[1]) for level in values.levels)
        return GroupValues(tuple(level[:, order[:: math.gcd(size, run)] // size] for level, size in sizes))

    offsets = matrix.offsets and reorder(matrix.offsets)
    return replace(matrix, codes=matrix.codes[:, order], scales=reorder(matrix.scales), offsets=offsets)
