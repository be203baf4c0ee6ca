"""Prefix trees and padded rows against a plain pass over each sequence."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.models import FAMILIES, plain_logprobs, random_llama, random_model
from trainer.logprobs import token_logprobs
from trainer.prefix_tree import prefix_tree
from trainer.tree_attention import takes_trees, use_trees_if_possible

PROMPT = [3, 4, 5, 6, 7, 8, 9]
SEQUENCES = [
    (PROMPT, [10, 11, 12]),
    ([3, 4, 20], [21]),  # another prompt, which opens alike
    (PROMPT, [10, 11, 12]),  # the same response twice
    (PROMPT, [10, 11]),  # the start of another response
    (PROMPT, [10, 13, 14, 15]),
    ([30], [index % 50 for index in range(200)]),  # so long that attention takes it in a block of its own
]


@given(st.lists(st.lists(st.sampled_from([1, 2, 256]), min_size=1, max_size=6), min_size=1, max_size=8))
def test_a_tree_has_each_prefix_once_and_its_paths_spell_the_sequences(sequences):
    tree = prefix_tree([np.array(sequence, np.int32) for sequence in sequences])
    assert len(tree.tokens) == len({tuple(each[: end + 1]) for each in sequences for end in range(len(each))})
    assert [tree.tokens[path].tolist() for path in tree.paths] == sequences
    assert all(tree.positions[path].tolist() == list(range(len(path))) for path in tree.paths)


def assert_like_a_plain_pass(model, plain, sequences, tolerance):
    expected = torch.cat([plain_logprobs(plain, prompt, response, 0.7) for prompt, response in sequences])
    tokens = [np.array(prompt + response) for prompt, response in sequences]
    logprobs = token_logprobs(model, tokens, [np.ones(len(response), bool) for _, response in sequences], 0.7)
    assert logprobs.tolist() == pytest.approx(expected.tolist(), abs=tolerance)

    weights = torch.randn(len(expected))
    (expected @ weights).backward()
    (logprobs @ weights).backward()
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        assert (ours.grad - theirs.grad).norm() <= 1e-3 * theirs.grad.norm() + 1e-4


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_gives_the_values_and_the_gradient_of_a_plain_pass(family):
    plain, model = random_model(family), random_model(family)
    use_trees_if_possible(model)
    assert takes_trees(model) == (family in ("gpt2", "qwen3", "qwen3_moe"))
    assert_like_a_plain_pass(model, plain, SEQUENCES, 2e-4)


def test_a_prompt_goes_through_the_model_once_and_masked_tokens_get_no_logits():
    model, seen = random_llama(0), []
    use_trees_if_possible(model)
    for layer in (model.model.layers[0].mlp, model.lm_head):
        layer.register_forward_hook(lambda _, __, output: seen.append(output.shape[1]))
    tokens = [np.array([*PROMPT, first, 1, 2]) for first in range(8)]
    assert len(token_logprobs(model, tokens, [np.array([True, False, True])] * 8, 1.0)) == 16
    assert seen == [len(PROMPT) + 8 * 2, 1 + 8]
    token_logprobs(model, tokens, [np.zeros(3, bool)] * 8, 1.0).sum().backward()
    assert not any(weight.grad.any() for weight in model.parameters())
