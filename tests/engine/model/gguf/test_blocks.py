import gguf
import numpy as np
import pytest

from longreach_engine.model.checkpoint.gguf.blocks import KEPT_TYPES, unpack


@pytest.mark.parametrize("tensor_type", sorted(KEPT_TYPES), ids=lambda each: each.name)
def test_blocks_unpack_to_the_very_values_that_ggufs_own_code_gives(tensor_type):
    values, block_bytes = gguf.GGML_QUANT_SIZES[tensor_type]
    rows = np.random.default_rng(0).integers(0, 256, (1400, 768 // values * block_bytes), np.uint8)
    if tensor_type.name == "NVFP4":
        rows[rows == 255] = 127  # no scale has its sign bit and NaN's bits
    with np.errstate(all="ignore"):
        expected = gguf.dequantize(rows, tensor_type)
    finite = np.isfinite(expected).reshape(-1, values).all(axis=1)  # random bytes make some scales NaN
    weight = unpack(rows, tensor_type)
    rows[:] = 0
    assert finite.mean() > 0.9
    found = weight.dequantize().numpy()
    np.testing.assert_array_equal(found.reshape(-1, values)[finite], expected.reshape(-1, values)[finite])
