"""A GGUF file's metadata and table of tensors, and the bytes of each tensor.

gguf's own reader makes several arrays for each string, which takes seconds on a vocabulary.
"""

import math
import mmap
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as TensorType
from gguf import GGUFValueType as ValueType
from numpy.typing import NDArray

from longreach_engine.errors import StartupError

SPLIT_SUFFIX = re.compile(r"-\d{5}-of-(\d{5})(?=\.gguf$)")
_LENGTH = struct.Struct("<Q")
_MAX_LENGTH = 1 << 26  # of a string or an array. A longer one is damage, and would fill the memory.
_BLOCK_BYTES = 1 << 20


@dataclass(frozen=True)
class TensorInfo:
    name: str
    type: TensorType
    shape: tuple[int, ...]  # in torch's order, which is the reverse of the file's
    path: Path
    offset: int  # from the start of the file

    @property
    def size(self) -> int:
        """In bytes."""
        values, block_bytes = gguf.GGML_QUANT_SIZES[self.type]
        return math.prod(self.shape) // values * block_bytes

    def split(self, *sizes: int) -> "Iterator[TensorInfo]":
        """Consecutive parts, along the first axis."""
        if sum(sizes) != self.shape[0] or min(sizes) <= 0:
            raise ValueError(f"the tensor {self.name} of shape {self.shape} does not split into {sizes}")
        offset = self.offset
        for size in sizes:
            yield (part := replace(self, shape=(size, *self.shape[1:]), offset=offset))
            offset += part.size

    def unbind(self) -> "list[TensorInfo]":
        return [replace(part, shape=self.shape[1:] or (1,)) for part in self.split(*[1] * self.shape[0])]

    def read(self) -> NDArray[np.uint8]:
        """[rows, bytes of each]. It is a copy, since a mapped file would count as resident memory."""
        with explain_errors(self.path):
            data = np.fromfile(self.path, np.uint8, self.size, offset=self.offset)
            return data.reshape(math.prod(self.shape[:-1]), self.size // math.prod(self.shape[:-1]))


@dataclass(frozen=True)
class GGUFFile:
    path: Path  # of the first part, if it is split
    metadata: dict[str, Any]
    tensors: dict[str, TensorInfo]


def part_names(name: str) -> list[str]:
    """The names of all the parts of a split file, from that of any one. Another file is its own only part."""
    count = int(split[1]) if (split := SPLIT_SUFFIX.search(name)) else 0
    return [SPLIT_SUFFIX.sub(f"-{part + 1:05}-of-{count:05}", name) for part in range(count)] or [name]


def read_gguf(path: Path) -> GGUFFile:
    paths = [path.with_name(name) for name in part_names(path.name)]
    if missing := [each.name for each in paths if not each.exists()]:
        raise StartupError(f"{path} is one part of a split file. Put {missing[0]} beside it.")
    parts = list(map(_read_part, paths))
    first, tensors = parts[0], {name: info for part in parts for name, info in part.tensors.items()}
    if (count := first.metadata.get("split.count") or 1) != len(parts):
        raise StartupError(
            f"{first.path} is one of {count} parts. Keep them in one folder, with their original names."
        )
    if first.metadata.get("split.tensors.count", len(tensors)) != len(tensors):
        raise StartupError(f"The parts of {first.path} are not of one model. Download or copy them again.")
    return replace(first, tensors=tensors)


@contextmanager
def explain_errors(path: Path) -> Iterator[None]:
    """For code that trusts a file's contents. A value of the wrong type or size can raise any of these."""
    try:
        yield
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, TypeError, LookupError, ArithmeticError, AttributeError, RuntimeError) as error:
        cause = " ".join(str(error).split())[:200]
        raise StartupError(f"{path} is damaged ({cause}). Download or copy it again.") from None


def _read_part(path: Path) -> GGUFFile:
    with explain_errors(path), path.open("rb") as file:
        _check_signature(path, file.read(8))
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            try:
                part = _Parser(data, path).parse()
            except struct.error:
                raise ValueError("it ends within its metadata") from None
            _check_complete(part, data)
    return part


def _check_signature(path: Path, start: bytes) -> None:
    if start.startswith(b"version "):
        raise StartupError(f"{path} is a Git LFS pointer. Fetch the file itself, with git lfs pull.")
    if not start.startswith(b"GGUF") or len(start) < 8:
        raise StartupError(
            f"{path} is not a GGUF file: it starts with {start!r}. "
            "Download or copy it again, or name the model's folder if it has another format."
        )
    if (version := int.from_bytes(start[4:], "little")) not in gguf.READER_SUPPORTED_VERSIONS:
        kind = "big-endian" if version and not version & 0xFFFF else f"of version {version}"
        raise StartupError(f"{path} is {kind}. Use a little-endian GGUF file of version 2 or 3.")


def _check_complete(part: GGUFFile, data: mmap.mmap) -> None:
    end = max((info.offset + info.size for info in part.tensors.values()), default=0)
    if len(data) < end:
        raise StartupError(
            f"{part.path} is cut short: it has {len(data):,} of {end:,} bytes. Download or copy it again."
        )
    # An interrupted copy into a preallocated file leaves zeros at its end. Earlier zeros may be meant.
    if matrices := [info for info in part.tensors.values() if len(info.shape) > 1]:
        blocks = (data[at : at + _BLOCK_BYTES] for at in range(matrices[-1].offset, end, _BLOCK_BYTES))
        if not any(block.strip(b"\0") for block in blocks):
            raise ValueError(f"it holds only zeros from the tensor {matrices[-1].name} on")


class _Parser:
    def __init__(self, data: mmap.mmap, path: Path) -> None:
        self._data, self._path = data, path
        self._at = 8  # past the signature

    def parse(self) -> GGUFFile:
        tensor_count, key_count = self._unpack("2Q")
        metadata = {self._strings(1)[0]: self._value() for _ in range(key_count)}
        entries = [self._tensor() for _ in range(tensor_count)]
        alignment = metadata.get(gguf.Keys.General.ALIGNMENT, gguf.GGUF_DEFAULT_ALIGNMENT)
        start, offset = self._at + -self._at % alignment, 0
        tensors = {}
        for entry in entries:  # they lie end to end, so a damaged type or shape shows here
            if entry.offset != offset or entry.name in tensors:
                raise ValueError(f"the tensor {entry.name} is out of place")
            tensors[entry.name] = replace(entry, offset=start + offset)
            offset += entry.size + -entry.size % alignment
        return GGUFFile(self._path, metadata, tensors)

    def _unpack(self, codes: str) -> tuple[Any, ...]:
        values = struct.unpack_from(f"<{codes}", self._data, self._at)
        self._at += struct.calcsize(f"<{codes}")
        return values

    def _strings(self, count: int) -> list[str]:
        data, end, length_at = self._data, self._at, _LENGTH.unpack_from
        strings = []
        for _ in range(count):
            (length,) = length_at(data, end)
            if length > _MAX_LENGTH:
                raise ValueError(f"the string at byte {end} has the length {length}")
            end += 8 + length
            strings.append(data[end - length : end].decode())
        self._at = end
        return strings

    def _value(self) -> Any:
        value_type = ValueType(*self._unpack("I"))
        if value_type == ValueType.ARRAY:
            item_type, count = self._unpack("IQ")
            return self._values(ValueType(item_type), count)
        (value,) = self._values(value_type, 1)
        # The shortest decimal that gives this float32 is the number that the model's config had.
        return float(str(np.float32(value))) if value_type == ValueType.FLOAT32 else value

    def _values(self, value_type: ValueType, count: int) -> list[Any]:
        if count > _MAX_LENGTH or value_type == ValueType.ARRAY:
            raise ValueError(f"the array at byte {self._at} has {count} values of type {value_type.name}")
        if value_type == ValueType.STRING:
            return self._strings(count)
        dtype = np.dtype(gguf.GGUFReader.gguf_scalar_to_np[value_type])
        (data,) = self._unpack(f"{count * dtype.itemsize}s")
        values: list[Any] = np.frombuffer(data, dtype).tolist()
        return values

    def _tensor(self) -> TensorInfo:
        (name,), (axes,) = self._strings(1), self._unpack("I")
        if not (name.isprintable() and 0 < axes <= 4):
            raise ValueError(f"the tensor {name!r} has {axes} axes")
        *sizes, type_number, offset = self._unpack(f"{axes}QIQ")
        if type_number not in gguf.GGML_QUANT_SIZES:
            raise StartupError(
                f"The tensor {name} in {self._path} has the unknown type {type_number}. "
                "Use another quantization of this model, such as Q4_K_M."
            )
        if not all(sizes) or sizes[0] % gguf.GGML_QUANT_SIZES[type_number][0]:
            raise ValueError(f"the tensor {name} has the shape {sizes[::-1]}")
        return TensorInfo(name, TensorType(type_number), tuple(sizes[::-1]), self._path, offset)
