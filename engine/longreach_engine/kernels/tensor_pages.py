"""KV as torch tensors, on either device: [layer][keys, values][slot][KV head][head size].

When it is quantized the numbers are int8, and a second tensor has a float32 scale for each head.
"""

from contextlib import AbstractContextManager, nullcontext

import numpy as np
import torch
from torch import Tensor

from longreach_engine.config import PAGE_SIZE, ModelShape


def _on(stream: torch.cuda.Stream | None) -> AbstractContextManager[object]:
    return torch.cuda.stream(stream) if stream else nullcontext()


class TensorPages:
    def __init__(
        self, shape: ModelShape, pages: int, dtype: torch.dtype, quantized: bool, device: torch.device
    ) -> None:
        heads = shape.layers, 2, pages * PAGE_SIZE, shape.kv_heads
        self.kv = torch.empty(
            *heads, shape.head_size, dtype=torch.int8 if quantized else dtype, device=device
        )
        self.scales = torch.empty(*heads, 1, device=device) if quantized else None
        self.size = shape.page_bytes(dtype.itemsize, quantized)
        self._down, self._up = (torch.cuda.Stream() if device.type == "cuda" else None for _ in range(2))

    @torch.inference_mode()
    def copy(self, source: int, target: int) -> None:
        for old, new in zip(self._parts(source), self._parts(target), strict=True):
            new.copy_(old)

    def fence(self) -> None:
        if self._up:
            self._up.wait_stream(torch.cuda.current_stream())

    def read(self, page: int) -> memoryview:
        with _on(self._down):
            return torch.cat([part.flatten() for part in self._parts(page)]).cpu().numpy().data

    @torch.inference_mode()
    def write(self, page: int, data: memoryview) -> None:
        parts = self._parts(page)
        pieces = torch.frombuffer(data, dtype=torch.uint8).split([part.numel() for part in parts])
        with _on(self._up):
            for part, piece in zip(parts, pieces, strict=True):
                part.copy_(piece.view(part.shape))
        if self._up:
            self._up.synchronize()

    def layer(self, index: int) -> list[Tensor]:
        """The numbers, and the scales if there are any."""
        return [each[index] for each in (self.kv, self.scales) if each is not None]

    def gather_pages(self, layer: int, pages: np.ndarray) -> list[Tensor]:
        chosen = torch.from_numpy(pages).to(self.kv.device)
        return [
            each.unflatten(1, (-1, PAGE_SIZE)).index_select(1, chosen).flatten(1, 2)
            for each in self.layer(layer)
        ]

    def _parts(self, page: int) -> list[Tensor]:
        own = slice(page * PAGE_SIZE, (page + 1) * PAGE_SIZE)
        return [each[:, :, own].view(torch.uint8) for each in (self.kv, self.scales) if each is not None]
