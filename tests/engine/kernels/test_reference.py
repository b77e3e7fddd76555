import torch

from longreach_engine.kernels.reference import attention, merge


def test_merged_attention_states_equal_full_attention_even_where_one_is_fully_masked():
    torch.manual_seed(0)
    queries, (keys, values) = torch.randn(9, 2, 3, 16), torch.randn(2, 9, 2, 16)
    visible = torch.ones(9, 9, dtype=torch.bool).tril()
    scaled = queries / queries.shape[-1] ** 0.5
    early, late = (
        attention(scaled, keys[part], values[part], visible[:, part]) for part in (slice(4), slice(4, 9))
    )
    heads = (tensor.transpose(0, 1) for tensor in (queries.flatten(1, 2), keys, values))
    whole = torch.nn.functional.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True)
    for merged in (merge(early, late), merge(late, early)):
        torch.testing.assert_close(merged.out.flatten(1, 2), whole.transpose(0, 1))
        torch.testing.assert_close(merged.lse, attention(scaled, keys, values, visible).lse)
