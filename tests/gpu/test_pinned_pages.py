"""Moving pages between the device and the pool of host buffers."""

import numpy as np
import pytest
import torch

from longreach_engine.config import PAGE_SIZE, ModelShape
from longreach_engine.kernels.pinned_pool import PinnedPool
from longreach_engine.kernels.tensor_pages import TensorPages
from support.driving import TRITON_DEVICE


def address(data):
    return np.frombuffer(data, np.uint8).ctypes.data


@pytest.fixture
def pages():
    shape = ModelShape(2, 64, 64, 2, 2, 16, 100, True)
    pages = TensorPages(shape, 2, torch.float16, True, torch.device(TRITON_DEVICE))
    pages.kv.random_(-127, 127), pages.scales.normal_()
    torch.get_device_module(TRITON_DEVICE).synchronize()
    return pages


def test_a_page_is_its_kv_and_then_its_scales_and_is_pinned_on_a_gpu(pages):
    data = pages.read(1)
    parts = (tensor[:, :, PAGE_SIZE:].cpu().numpy().tobytes() for tensor in (pages.kv, pages.scales))
    assert bytes(data) == b"".join(parts)
    assert torch.frombuffer(data, dtype=torch.uint8).is_pinned() == (TRITON_DEVICE == "cuda")
    pages.write(0, data)
    assert pages.read(0) == data


def test_a_buffer_is_used_again_only_after_its_last_view_is_dropped(pages):
    view = pages.read(1)[8:]
    expected = bytes(view)
    addresses = {address(pages.read(0)) for _ in range(100)}
    assert bytes(view) == expected
    assert max(addresses) - min(addresses) < 32 * pages.size  # one slab
    kept = [pages.read(0) for _ in range(100)]
    assert len(set(map(address, kept))) == 100 and addresses <= set(map(address, kept))


def test_once_pinning_fails_the_pool_says_so_and_goes_on_with_pageable_memory(monkeypatch, caplog):
    empty = torch.empty

    def empty_without_pinning(*size, pin_memory=False, **options):
        if pin_memory:
            raise RuntimeError("CUDA error: out of memory\nAdvice on debugging.")
        return empty(*size, **options)

    monkeypatch.setattr(torch, "empty", empty_without_pinning)
    pool = PinnedPool(100, pinned=True)
    assert [len(each) for each in [pool.take() for _ in range(50)]] == [100] * 50
    (message,) = caplog.messages
    assert message.endswith("CUDA error: out of memory")
