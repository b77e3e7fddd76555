"""A GGUF file's tensors as transformers would have them, except that matrices stay quantized."""

import logging
import math
from collections import Counter
from dataclasses import replace
from functools import partial

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as TensorType

from longreach_engine.errors import StartupError
from longreach_engine.kernels.quantized_weight import GroupValues, Matrix, QuantizedWeight, as_floats
from longreach_engine.model.checkpoint.gguf import blocks
from longreach_engine.model.checkpoint.gguf.architectures import find_architecture
from longreach_engine.model.checkpoint.gguf.conversions import restore
from longreach_engine.model.checkpoint.gguf.file import GGUFFile, TensorInfo, explain_errors
from longreach_engine.model.checkpoint.gguf.names import named_tensors
from longreach_engine.model.checkpoint.tensor_files import StoredTensor
from longreach_engine.model.config import ModelConfig

logger = logging.getLogger(__name__)

_FLOATS = {TensorType.F32: torch.float32, TensorType.F16: torch.float16, TensorType.BF16: torch.bfloat16}


def list_gguf_tensors(file: GGUFFile, model: ModelConfig) -> dict[str, StoredTensor]:
    """By transformers' names."""
    _check_types(file)
    interleaved_rope = find_architecture(file).interleaved_rope

    def read(name: str, info: TensorInfo) -> Matrix:
        with explain_errors(info.path):
            stored = _scaled(_read(info), _read(scales[name])) if name in scales else _read(info)
            return restore(name, stored, model, interleaved_rope)

    with explain_errors(file.path):
        named = named_tensors(file, model.shape)
    scales = {  # NVFP4 has a second scale, for a whole matrix
        name: named.pop(scale)
        for name, info in list(named.items())
        if info.type == TensorType.NVFP4 and (scale := name.removesuffix("weight") + "scale") in named
    }
    return {
        name: StoredTensor(
            info.name,
            info.path,
            info.shape,
            partial(read, name, info),
            quantized_bytes=info.size * _stays_quantized(info),
        )
        for name, info in named.items()
    }


def loaded_size(info: TensorInfo) -> int:
    """In bytes, if floats take 16 bits."""
    return info.size if _stays_quantized(info) else 2 * math.prod(info.shape)


def _check_types(file: GGUFFile) -> None:
    rare = [info for info in file.tensors.values() if info.type not in {*_FLOATS, *blocks.KEPT_TYPES}]
    for tensor_type, count in Counter(info.type for info in rare).items():
        try:
            gguf.dequantize(np.zeros(gguf.GGML_QUANT_SIZES[tensor_type][1], np.uint8), tensor_type)
        except NotImplementedError:
            raise StartupError(
                f"{file.path} has tensors of the type {tensor_type.name}, which is not supported. "
                "Use another quantization of this model, such as Q4_K_M."
            ) from None
        logger.warning(
            "Widening %d tensors of the type %s to floats, which take more memory and time.",
            count,
            tensor_type.name,
        )


def _stays_quantized(info: TensorInfo) -> bool:
    return info.type in blocks.KEPT_TYPES and len(info.shape) == 2


def _scaled(matrix: Matrix, scale: Matrix) -> Matrix:
    if not isinstance(matrix, QuantizedWeight):
        raise ValueError(f"it has a scale for a tensor of shape {tuple(matrix.shape)}")
    by_output = as_floats(scale).float().reshape(1, 1).repeat(len(matrix), 1)
    return replace(matrix, scales=GroupValues((*matrix.scales.levels, by_output)))


def _read(info: TensorInfo) -> Matrix:
    rows = info.read()
    if info.type in _FLOATS:
        return torch.from_numpy(rows).view(_FLOATS[info.type]).reshape(info.shape)
    if _stays_quantized(info):
        return blocks.unpack(rows, info.type)
    with np.errstate(all="ignore"):  # a value that is not finite is refused later, by name
        return torch.from_numpy(gguf.dequantize(rows, info.type)).reshape(info.shape)
