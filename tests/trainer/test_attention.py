import pytest
import torch

from trainer.attention import attend


@pytest.mark.parametrize("key_bias", [0, 100])
def test_bfloat16_attention_is_close_to_float32_even_under_a_large_bias_on_the_keys(key_bias):
    torch.manual_seed(0)
    queries, keys, values = torch.randn(2, 6, 5, 16), torch.randn(2, 2, 9, 16) + key_bias, torch.randn(2, 2, 9, 16)
    results = []
    for dtype in (torch.bfloat16, torch.float32):
        inputs = [each.bfloat16().to(dtype).requires_grad_() for each in (queries, keys, values)]
        mixed = attend(*inputs, scale=0.25)
        results.append([mixed, *torch.autograd.grad(mixed, inputs, queries.to(dtype))])
    for rough, exact in zip(*results, strict=True):
        assert (rough - exact).norm() < 0.02 * exact.norm()
