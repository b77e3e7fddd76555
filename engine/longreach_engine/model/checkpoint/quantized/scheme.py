"""Reading a checkpoint's `quantization_config`, so that an unknown format is refused before any download."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any

from longreach_engine.errors import StartupError
from longreach_engine.memory_path import AnyPath
from longreach_engine.model.config import QuantizationScheme
from longreach_engine.system.jsonfile import read_json

MODELOPT_CONFIG = "hf_quant_config.json"  # earlier releases of ModelOpt wrote their settings only here

_OFF: tuple[object, ...] = (None, False, {}, [])
_COMPRESSED_FORMATS = (
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"),
)
_MODELOPT_BITS = {"FP8": 8, "FP8_PER_CHANNEL_PER_TOKEN": 8, "NVFP4": 4, "W4A16_NVFP4": 4}
NVFP4_GROUP, MX_GROUP = 16, 32


@dataclass(frozen=True)
class _Settings:
    """A `quantization_config`, or an object within it."""

    path: AnyPath
    method: str
    values: dict[str, Any]

    def choice(self, name: str, allowed: Collection[object], default: object = None) -> Any:
        value = default if self.values.get(name) is None else self.values[name]
        if value not in tuple(allowed):
            raise self.refusal(name, value)
        return value

    def require_off(self, *names: str) -> None:
        for name in names:
            self.choice(name, _OFF)

    def sizes(self, *names: str) -> frozenset[int]:
        """Of groups or blocks. -1 stands for a whole channel."""
        found: set[int] = set()
        for name in names:
            value = self.values.get(name) or []
            sizes = value if isinstance(value, list) else [value]
            if not all(isinstance(size, int) and (size > 0 or size == -1) for size in sizes):
                raise self.refusal(name, value)
            found.update(sizes)
        return frozenset(found - {-1})

    def inner(self, name: str) -> "_Settings":
        values = self.values.get(name) or {}
        if not isinstance(values, dict):
            raise self.refusal(name, values)
        return replace(self, values=values)

    def each(self, name: str) -> "list[_Settings]":
        """The objects in a mapping."""
        mapping = self.inner(name)
        return [mapping.inner(key) for key in mapping.values]

    def refusal(self, name: str, value: object) -> StartupError:
        return StartupError(
            f"{self.path} has a quantization_config for {self.method} with {name} = {repr(value)[:60]}, "
            "which is not supported. Use another quantization of this model."
        )


def read_scheme(folder: AnyPath, quantization_config: object) -> QuantizationScheme | None:
    path, values = folder / "config.json", quantization_config
    if values is None and (folder / MODELOPT_CONFIG).exists():
        path = folder / MODELOPT_CONFIG
        values = read_json(path) | {"quant_method": "modelopt"}
    if values is None:
        return None
    method = values.get("quant_method") if isinstance(values, dict) else None
    if not isinstance(values, dict) or str(method).lower() not in _READERS:
        named = f"for {str(method)[:60]}" if method else "with no quant_method"
        raise StartupError(
            f"{path} has a quantization_config {named}, which is not supported. "
            f"Longreach reads {', '.join(_READERS)} and GGUF."
        )
    method = str(method).lower()
    return _READERS[method](_Settings(path, method, values))


def _fp8(settings: _Settings) -> QuantizationScheme:
    settings.choice("expert_dtype", ["fp8"], "fp8")
    settings.choice("fmt", ["e4m3"], "e4m3")
    return QuantizationScheme(settings.method, frozenset([8]), settings.sizes("weight_block_size"))


def _mxfp4(settings: _Settings) -> QuantizationScheme:
    return QuantizationScheme(settings.method, frozenset([4]), frozenset([MX_GROUP]))


def _modelopt(settings: _Settings) -> QuantizationScheme:
    own = settings.inner("quantization") if "quantization" in settings.values else settings
    layers = own.each("quantized_layers") if own.values.get("quant_algo") == "MIXED_PRECISION" else []
    bits = frozenset(_MODELOPT_BITS[each.choice("quant_algo", _MODELOPT_BITS)] for each in layers or [own])
    return QuantizationScheme(settings.method, bits, own.sizes("group_size") | {NVFP4_GROUP})


def _compressed_tensors(settings: _Settings) -> QuantizationScheme:
    """Its own package does not serve here: it no longer takes the `actorder` of published checkpoints."""
    settings.require_off("transform_config", "moe_sparsity_config")
    settings.inner("sparsity_config").choice("format", ["dense"], "dense")
    bits, sizes, reordered, symmetries = set(), frozenset[int](), False, set()
    for group in settings.each("config_groups"):
        if not (weights := group.inner("weights")).values:
            continue
        group.choice("format", _COMPRESSED_FORMATS, settings.values.get("format"))
        is_float = weights.choice("type", ["int", "float"], "int") == "float"
        bits.add(weights.choice("num_bits", [4, 8] if is_float else range(1, 9), 8))
        weights.choice("strategy", [None, "tensor", "channel", "group", "tensor_group", "block"])
        weights.require_off("sub_block_structure")
        sizes |= weights.sizes("group_size", "block_structure")
        reordered |= weights.values.get("actorder") in (True, "group", "dynamic")
        symmetries.add(weights.choice("symmetric", [True, False], True))
    # With no bits, only activations or KV were calibrated, and their scales are all that the files add.
    return QuantizationScheme(
        settings.method, frozenset(bits or [16]), sizes, reordered, symmetries == {False}
    )


def _packed_integers(
    settings: _Settings, method: str, widths: Collection[int], overrides: str = "dynamic"
) -> QuantizationScheme:
    """The setting named by `overrides` gives some layers other bits or group sizes."""
    settings.choice("pack_dtype", ["int32"], "int32")
    settings.require_off("is_marlin_format", "adapter", "rotation", "rotation_config")
    default = settings.choice("bits", widths, 4)
    layers = [settings, *settings.each(overrides)]
    bits = {each.choice("bits", [*widths, 16, 32], default) for each in layers}  # 16 or 32: left as floats
    sizes = frozenset[int]().union(*(each.sizes("group_size") for each in layers))
    return QuantizationScheme(method, frozenset(bits), sizes)


def _gptq(settings: _Settings) -> QuantizationScheme:
    versions = ["gptq", "gptq_v2"]
    version = settings.choice("checkpoint_format", versions, settings.choice("format", versions, "gptq"))
    layers = [settings, *settings.each("dynamic")]
    act_order = any(each.values.get("desc_act") for each in layers) and not settings.values.get(
        "static_groups"
    )
    return replace(_packed_integers(settings, version, [2, 3, 4, 8]), act_order=act_order)


def _awq(settings: _Settings) -> QuantizationScheme:
    for name in ("version", "format", "checkpoint_format"):
        settings.choice(name, ["gemm", "GEMM"], "gemm")
    if settings.values.get("backend") == "llm-awq":
        raise settings.refusal("backend", "llm-awq")
    return _packed_integers(settings, "awq", [4])


def _auto_round(settings: _Settings) -> QuantizationScheme:
    """It borrows the layout of GPTQ or of AWQ."""
    layouts = {"auto_round:auto_gptq": "gptq", "auto_round": "gptq_v2", "auto_round:auto_awq": "awq"}
    layout = layouts[settings.choice("packing_format", layouts, "auto_round:auto_gptq")]
    settings.choice("data_type", ["int"], "int")
    return _packed_integers(settings, layout, [4] if layout == "awq" else [2, 3, 4, 8], "extra_config")


_READERS: dict[str, Callable[[_Settings], QuantizationScheme]] = {
    "fp8": _fp8,
    "fbgemm_fp8": _fp8,
    "compressed-tensors": _compressed_tensors,
    "gptq": _gptq,
    "awq": _awq,
    "auto-round": _auto_round,
    "mxfp4": _mxfp4,
    "modelopt": _modelopt,
}
