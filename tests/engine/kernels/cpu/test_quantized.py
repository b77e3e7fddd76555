"""The products with quantized weights, against the same weights dequantized."""

import numpy as np
import pytest
import torch

from longreach_engine.kernels.cpu.backend import NumbaKernels
from longreach_engine.kernels.cpu.quantized.packed import packables
from longreach_engine.kernels.interface import LinearWeights, NormWeights
from support.kernels import Subject, dense
from support.quantized_formats import FORMATS, random_weight

pytestmark = pytest.mark.slow

NUMBA = Subject(lambda shape: NumbaKernels(shape, threads=2), lambda x: x.numpy().copy(), tolerance=0.02)


def exactly_representable(rows, inputs):
    """Rounding changes nothing: each block is integers up to 127, times a power of two."""
    x = torch.randint(-127, 128, (rows, inputs)).float()
    x[:, ::64] = 127
    return x * 2.0 ** torch.randint(-3, 3, (rows, inputs // 64 + 1)).repeat_interleave(64, 1)[:, :inputs]


@pytest.mark.parametrize("name", FORMATS)
def test_a_product_is_exact_and_the_same_in_any_batch(name):
    ours, _ = NUMBA.backends()
    weight, x = random_weight(name, 80, 768), exactly_representable(110, 768)
    assert packables([weight])
    linear = ours.linear(LinearWeights(weight), None)
    together = linear(x.numpy())
    NUMBA.assert_close(together, x @ weight.dequantize().T, slack=1e-4)
    for rows in (1, 2, 3, 4, 5, 8, 13):
        assert np.array_equal(np.concatenate([linear(each.numpy()) for each in x.split(rows)]), together)


@pytest.mark.parametrize("name", ["Q4_K", "Q5_0", "Q6_K", "Q8_0", "IQ4_XS", "uint8"])
@pytest.mark.parametrize("code", [0, -1])
def test_the_largest_products_do_not_saturate(name, code):
    ours, _ = NUMBA.backends()
    weight, x = random_weight(name, 16, 256), torch.tensor([[127.0], [-127.0]]).repeat(6, 256)
    weight.codes.fill_(code % len(weight.code_type.table))
    result = ours.linear(LinearWeights(weight), None)(x.numpy())
    NUMBA.assert_close(result, x @ weight.dequantize().T, slack=1e-3)


@pytest.mark.parametrize(("name", "inputs"), [("Q4_0", 96), ("NVFP4", 16), ("int8", 208), ("fp8", 208)])
def test_inputs_are_padded_to_whole_blocks(name, inputs):
    ours, _ = NUMBA.backends()
    weight, x = random_weight(name, 16, inputs), exactly_representable(20, inputs)
    result = ours.linear(LinearWeights(weight), None)(x.numpy())
    NUMBA.assert_close(result, x @ weight.dequantize().T, slack=1e-4)


@pytest.mark.parametrize(("start", "stop"), [(0, 384), (96, 192), (8, 24)])
def test_a_shard_that_cuts_groups_keeps_its_values(start, stop):
    ours, _ = NUMBA.backends()
    weight, x = random_weight("Q4_K", 16, 768)[:, start:stop], torch.randn(3, stop - start)
    NUMBA.assert_close(ours.linear(LinearWeights(weight), None)(x.numpy()), x @ weight.dequantize().T)


@pytest.mark.parametrize("rows", [0, 1, 50])
@pytest.mark.parametrize(
    "names",
    [
        ("Q4_K", "Q4_K"),
        ("Q4_K", "Q6_K"),
        ("MXFP4", "IQ4_XS"),
        ("fp8", "fp8"),
        ("fp8", "Q8_0"),
        ("Q4_K", None),
    ],
)
def test_fused_norms_and_epilogues_match_whether_or_not_the_parts_share_a_format(names, rows):
    ours, exact = NUMBA.backends()
    first, second = (
        LinearWeights(random_weight(name, 176, 256), torch.randn(176)) if name else dense(176, 256)
        for name in names
    )
    x, residual = torch.randn(rows, 256), torch.randn(rows, 176)
    norm = NormWeights(torch.rand(256) + 0.5, 1e-5)
    for op, weights, operands in (
        ("merged_linear", ([first.select(slice(8)), second, first.select(slice(8, 176))], norm), [30 * x]),
        ("gated_linear", (first, second, norm, "silu"), [30 * x]),
        ("linear_add", (first,), [x, residual]),
    ):
        result = getattr(ours, op)(*weights)(*map(NUMBA.rows, operands))
        NUMBA.assert_close(result, getattr(exact, op)(*weights)(*operands))


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_an_input_that_is_not_finite_spoils_its_own_row_and_no_other(value):
    ours, _ = NUMBA.backends()
    x = torch.randn(3, 256).numpy()
    x[1, 70], x[2] = value, 0
    result = ours.linear(LinearWeights(random_weight("Q4_K", 16, 256)), None)(x)
    assert np.isfinite(result[0]).all() and np.isnan(result[1]).all() and not result[2].any()


@pytest.mark.parametrize("name", FORMATS)
def test_an_embedding_gives_its_rows_and_serves_as_the_lm_head(name):
    ours, exact = NUMBA.backends()
    table, norm = random_weight(name, 203, 512), NormWeights(torch.rand(512), 1e-5)
    tokens = np.array([0, 9, 63, 64, 202], np.int32)
    vocabulary, rows = ours.vocabulary(table, None, norm), table.dequantize()[tokens]
    for embed in (vocabulary.embed, ours.embedding(table)):
        np.testing.assert_allclose(embed(tokens), rows, rtol=1e-6)
        with pytest.raises(IndexError):
            embed(np.array([203], np.int32))
    NUMBA.assert_close(vocabulary.logits(rows.numpy()), exact.vocabulary(table, None, norm).logits(rows))
