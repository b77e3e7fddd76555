"""The paged KV cache as torch tensors, for the Triton and reference backends.

    kv      [layer][keys, values][slot][KV head][head size]    the model's dtype, or int8
    scales  [layer][keys, values][slot][KV head][1]            float32, only with int8

A slot is page id * PAGE_SIZE + offset in the page. A page's bytes are its part of `kv`, then of `scales`.
"""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from longreach_engine.config import PAGE_SIZE, ModelShape
from longreach_engine.kernels.pinned_pool import PinnedPool


def _on_stream(stream: torch.cuda.Stream | None) -> AbstractContextManager[object]:
    return torch.cuda.stream(stream) if stream else nullcontext()


class _DevicePages(ABC):
    """A `PageStorage`. On a GPU, `read` and `write` have their own streams, so they overlap with steps."""

    def __init__(self, page_bytes: int, device: torch.device) -> None:
        self.size = page_bytes
        self.host_buffers = PinnedPool(self.size, pinned=device.type == "cuda")
        self._read_stream = torch.cuda.Stream() if device.type == "cuda" else None
        self._write_stream = torch.cuda.Stream() if device.type == "cuda" else None

    @torch.inference_mode()
    def copy(self, source: int, target: int) -> None:
        for source_part, target_part in zip(self._byte_views(source), self._byte_views(target), strict=True):
            target_part.copy_(source_part)

    def fence(self) -> None:
        if self._write_stream:
            self._write_stream.wait_stream(torch.cuda.current_stream())

    def read(self, page: int) -> memoryview:
        """The host cache keeps the pinned result, so its restores need no staging copy either."""
        data = self.host_buffers.take()
        with _on_stream(self._read_stream):
            for on_device, on_host in self._pair_parts(page, data):
                on_host.copy_(on_device)
        return data

    @torch.inference_mode()
    def write(self, page: int, data: memoryview) -> None:
        with _on_stream(self._write_stream):
            for on_device, on_host in self._pair_parts(page, data):
                on_device.copy_(on_host)
        if self._write_stream:
            self._write_stream.synchronize()

    def _pair_parts(self, page: int, data: memoryview) -> list[tuple[Tensor, Tensor]]:
        """Each part of a page, with its place in `data`."""
        parts = self._byte_views(page)
        places = torch.frombuffer(data, dtype=torch.uint8).split([part.numel() for part in parts])
        return [(part, place.view(part.shape)) for part, place in zip(parts, places, strict=True)]

    @abstractmethod
    def _byte_views(self, page: int) -> list[Tensor]:
        """The parts of a page, in the order of its bytes."""


class TensorPages(_DevicePages):
    """The pages of the uniform layout.

    Consecutive pages of a layer form an ordinary tensor, which cuDNN or FlashAttention can read in place.
    """

    def __init__(
        self, shape: ModelShape, pages: int, dtype: torch.dtype, quantized: bool, device: torch.device
    ) -> None:
        super().__init__(shape.page_bytes(dtype.itemsize, quantized), device)
        heads = shape.layers, 2, pages * PAGE_SIZE, shape.kv_heads
        self.dtype, kv_dtype = dtype, torch.int8 if quantized else dtype
        self.kv = torch.empty(*heads, shape.head_size, dtype=kv_dtype, device=device)
        self.scales = torch.empty(*heads, 1, device=device) if quantized else None

    def layer(self, index: int) -> list[Tensor]:
        """One layer of `kv`, and of `scales` if there are any."""
        return [tensor[index] for tensor in self._tensors()]

    def gather_pages(self, layer: int, pages: np.ndarray) -> list[Tensor]:
        """Like `layer`, but a copy that holds only those pages, in that order."""
        page_ids = torch.from_numpy(pages).to(self.kv.device)
        return [tensor.index_select(1, page_ids).flatten(1, 2) for tensor in by_page(self.layer(layer))]

    def _tensors(self) -> list[Tensor]:
        return [self.kv] if self.scales is None else [self.kv, self.scales]

    def _byte_views(self, page: int) -> list[Tensor]:
        slots = slice(page * PAGE_SIZE, (page + 1) * PAGE_SIZE)
        return [tensor[:, :, slots].view(torch.uint8) for tensor in self._tensors()]


class TensorPool(_DevicePages):
    """`PoolPages` for the Triton backend."""

    def __init__(self, pages: int, page_bytes: int, device: torch.device) -> None:
        super().__init__(page_bytes, device)
        self.pool = torch.empty(pages, page_bytes, dtype=torch.uint8, device=device)

    def _byte_views(self, page: int) -> list[Tensor]:
        return [self.pool[page]]


class PoolPages:
    """A `PageStorage` whose pages are each one run of bytes, for a layout that is not uniform."""

    def __init__(self, pool: Tensor) -> None:
        """`pool` is [pages, bytes] of uint8."""
        self.pool, self.size = pool, pool.shape[1]
        self.floats: Any = pool.view(torch.float32).numpy()  # as the backend's recurrent kernel takes it

    @torch.inference_mode()
    def copy(self, source: int, target: int) -> None:
        self.pool[target] = self.pool[source]

    def fence(self) -> None:
        """Nothing to wait for: steps on the CPU are synchronous."""

    def read(self, page: int) -> memoryview:
        return self.pool[page].numpy().copy().data

    def write(self, page: int, data: memoryview) -> None:
        self.pool[page].numpy()[:] = np.frombuffer(data, np.uint8)


def by_page(layer: list[Tensor]) -> list[Tensor]:
    """From `TensorPages.layer`: the KV, and any scales, as [2, pages, token, head, ...]."""
    return [tensor.unflatten(1, (-1, PAGE_SIZE)) for tensor in layer]


def layer_views(layer: Tensor, shape: ModelShape, dtype: torch.dtype, quantized: bool) -> list[Tensor]:
    """From a layer's bytes in each page: its KV, and any scales, as [2, pages, token, head, ...]."""
    heads = 2, PAGE_SIZE, shape.kv_heads, -1
    if not quantized:
        parts = [layer.view(dtype)]
    else:
        kv, scales = layer.tensor_split([2 * PAGE_SIZE * shape.kv_heads * shape.head_size], dim=1)
        parts = [kv.view(torch.int8), scales.view(torch.float32)]
    return [part.unflatten(1, heads).transpose(0, 1) for part in parts]
