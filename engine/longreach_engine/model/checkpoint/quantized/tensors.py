"""Listing each quantized matrix of a checkpoint in place of the tensors that make it up."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from longreach_engine.errors import StartupError
from longreach_engine.kernels.quantized_weight import Matrix
from longreach_engine.model.checkpoint.quantized.gptq import gptq_shape, read_gptq
from longreach_engine.model.checkpoint.quantized.parts import Parts
from longreach_engine.model.checkpoint.quantized.scaled import read_scaled, scaled_shape
from longreach_engine.model.checkpoint.tensor_files import FileTensor, StoredTensor
from longreach_engine.model.config import QuantizationScheme

_GPTQ_PART = re.compile(r"(.*)\.(qweight|qzeros|scales|g_idx)")
_SCALED_PART = re.compile(
    r"(.*\.weight|.*\.experts\.(?:gate_up|up|down)_proj)"
    r"_(packed|blocks|scale|scales|scale_inv|scale_2|global_scale|zero_point|shape|g_idx)"
)
_SCALE_NAMES = {"scales": "scale", "scale_inv": "scale"}  # in spite of its name, the last multiplies too
# For rounding activations and KV as the quantizer did. The backends compute their own, or round nothing.
_CALIBRATION = re.compile(r"[._](input|output|activation|q|k|v|kv)_(scale|zero_point|global_scale|scale_ub)$")

type Named = Iterator[tuple[str, StoredTensor]]


def gather_quantized(tensors: dict[str, FileTensor], scheme: QuantizationScheme) -> dict[str, StoredTensor]:
    plain: dict[str, FileTensor] = {}
    matrices: dict[str, dict[str, FileTensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        if part := _GPTQ_PART.fullmatch(name):
            matrices[f"{part[1]}.weight"][part[2]] = tensor
        elif part := _SCALED_PART.fullmatch(name):
            matrices[part[1]][_SCALE_NAMES.get(part[2], part[2])] = tensor
        elif not _CALIBRATION.search(name):
            plain[name] = tensor
    gathered: dict[str, StoredTensor] = {}
    for name, own in matrices.items():
        parts = Parts(name, own | {"weight": plain.pop(name)} if name in plain else own, scheme)
        if not name.endswith(".weight"):
            gathered.update(_unstack_experts(parts, plain.pop(f"{name}_bias", None)))
            continue
        gathered[name] = _matrix(parts)
        # AutoGPTQ gives every layer a bias, of zeros if the model has none.
        bias = plain.get(bias_name := f"{name.removesuffix('weight')}bias")
        if "qweight" in parts and bias and not bias.read().any():
            plain[bias_name] = replace(bias, optional=True)
    return {**plain, **gathered}


def _matrix(parts: Parts) -> StoredTensor:
    is_gptq = bool(parts.tensors.keys() & {"qweight", "qzeros", "scales"})
    shape, read = (gptq_shape, read_gptq) if is_gptq else (scaled_shape, read_scaled)
    first = next(iter(parts.tensors.values()))
    size = sum(each.nbytes for each in parts.tensors.values())
    return StoredTensor(parts.name, first.path, shape(parts), partial(read, parts), quantized_bytes=size)


def _unstack_experts(parts: Parts, bias: FileTensor | None) -> Named:
    """Gate is above up, except in gpt-oss. There they alternate, and each has a bias."""
    module, _, stacked = parts.name.rpartition(".")
    projections = ("gate_proj", "up_proj") if stacked == "gate_up_proj" else (stacked,)
    if bias and "blocks" not in parts:
        raise StartupError(f"{parts.name} is quantized with {parts.scheme.method}. For gpt-oss, use MXFP4.")
    count = max(each.shape[:1] for each in parts.tensors.values())
    for role, each in parts.tensors.items():
        if each.shape[:1] not in ((), count) or not count:
            raise parts.mismatch(role)

    def read_rows(matrix: StoredTensor, rows: slice) -> Matrix:
        return matrix.read()[rows]

    for expert in range(count[0]):
        whole = _matrix(own := replace(parts, expert=expert))
        (outputs, inputs), ways = whole.shape, len(projections)
        height, size = outputs // ways, whole.quantized_bytes // count[0] // ways
        if bias and bias.shape != (*count, outputs):
            raise replace(own, tensors={"bias": bias}).mismatch("bias")
        for index, projection in enumerate(projections):
            name = f"{module}.{expert}.{projection}"
            rows = slice(index, None, ways) if bias else slice(index * height, (index + 1) * height)
            read = partial(read_rows, whole, rows)
            yield f"{name}.weight", replace(whole, shape=(height, inputs), read=read, quantized_bytes=size)
            if bias:
                yield f"{name}.bias", bias.part((expert, rows), (height,))
