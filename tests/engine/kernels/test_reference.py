import torch

from longreach_engine.kernels.reference import attention, merge


def test_merged_parts_equal_the_whole_even_where_a_part_is_all_masked():
    torch.manual_seed(0)
    queries, (keys, values) = torch.randn(9, 2, 3, 16), torch.randn(2, 9, 2, 16)
    visible = torch.ones(9, 9, dtype=torch.bool).tril()
    early, late = (
        attention(queries / queries.shape[-1] ** 0.5, keys[part], values[part], visible[:, part])
        for part in (slice(4), slice(4, 9))
    )
    heads = (tensor.transpose(0, 1) for tensor in (queries.flatten(1, 2), keys, values))
    whole = torch.nn.functional.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True)
    for merged in (merge(early, late), merge(late, early)):
        torch.testing.assert_close(merged.out.flatten(1, 2), whole.transpose(0, 1))
        torch.testing.assert_close(
            merged.lse, attention(queries / queries.shape[-1] ** 0.5, keys, values, visible).lse
        )
