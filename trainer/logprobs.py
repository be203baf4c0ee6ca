"""Log-probabilities of chosen tokens, with logits only where the loss needs them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trainer.prefix_tree import Indices, prefix_tree
from trainer.team import ALONE, Team
from trainer.tree_attention import TreeAttention, takes_trees

CHUNK_LOGITS = {"cpu": 2**17, "cuda": 2**24}
"""Logits per chunk: few enough to stay in a CPU's cache, and enough to be worth a kernel launch on a GPU."""

Tokens = NDArray[np.integer]


def token_logprobs(
    model: Any, sequences: Sequence[Tokens], scored: Sequence[NDArray[np.bool_]], temperature: float, team: Team = ALONE
) -> Tensor:
    """The log-probability of each scored token, in order. Each mask in `scored` is aligned with its sequence's end."""
    device = model.device
    inputs, scored_places, is_own = _laid_out(model, sequences, scored, team)
    scored_tokens = [tokens[len(tokens) - len(mask) :][mask] for tokens, mask in zip(sequences, scored, strict=True)]
    pairs = np.stack([scored_places, np.concatenate(scored_tokens)[is_own]])
    # In a tree, several sequences may score a token at the same node, or even the same token. Compute each once.
    (places, chosen), choice_of_token = np.unique(pairs, axis=1, return_inverse=True)
    places, place_of_choice = np.unique(places, return_inverse=True)
    logits = _logits_at(model, inputs, _tensor(places, device))
    logprobs = _ChosenLogprobs.apply(logits, _tensor(place_of_choice, device), _tensor(chosen, device), temperature)
    return team.joined(logprobs[_tensor(choice_of_token.reshape(-1), device)], is_own)


def token_logits(
    model: Any, sequences: Sequence[Tokens], scored: Sequence[NDArray[np.bool_]], team: Team = ALONE
) -> tuple[Tensor, NDArray[np.bool_]]:
    """The logits that this member's scored tokens were drawn from, in order, and which of the tokens those are."""
    inputs, places, is_own = _laid_out(model, sequences, scored, team)
    return _logits_at(model, inputs, _tensor(places, model.device)), is_own


def _laid_out(
    model: Any, sequences: Sequence[Tokens], scored: Sequence[NDArray[np.bool_]], team: Team
) -> tuple[dict[str, Any], Indices, NDArray[np.bool_]]:
    """This member's inputs, the places among them that predict a scored token, and which tokens those are."""
    contexts = [tokens[:-1] for tokens in sequences]
    inputs, paths = _as_tree(contexts, model.device, team) if takes_trees(model) else _as_rows(contexts, model.device)
    places = np.concatenate([path[len(path) - len(mask) :][mask] for path, mask in zip(paths, scored, strict=True)])
    members, own_places = np.divmod(places, inputs["input_ids"].numel())
    is_own = members == team.place
    return inputs, own_places[is_own], is_own


def _as_tree(sequences: list[Tokens], device: torch.device, team: Team) -> tuple[dict[str, Any], list[Indices]]:
    tree = prefix_tree(sequences)
    tokens = _tensor(team.own(tree.tokens)[None], device)
    positions = _tensor(team.own(tree.positions)[None], device)
    attention = TreeAttention(tree, device, team)
    return {"input_ids": tokens, "position_ids": positions, "tree_attention": attention}, tree.paths


def _as_rows(sequences: list[Tokens], device: torch.device) -> tuple[dict[str, Any], list[Indices]]:
    """Lay the sequences out as rows. They are padded on the right, so a causal model needs no mask."""
    width = max(map(len, sequences))
    tokens = np.zeros((len(sequences), width), dtype=np.int64)
    for row, sequence in zip(tokens, sequences, strict=True):
        row[: len(sequence)] = sequence
    paths = [row * width + np.arange(len(sequence)) for row, sequence in enumerate(sequences)]
    return {"input_ids": _tensor(tokens, device)}, paths


def _logits_at(model: Any, inputs: dict[str, Any], places: Tensor) -> Tensor:
    """The logits at `places` only. A hook selects the head's input, so later steps such as soft-capping still apply."""
    head = model.get_output_embeddings()
    hook = head.register_forward_pre_hook(lambda _, states: (states[0].flatten(0, 1).index_select(0, places)[None],))
    try:
        logits: Tensor = model(**inputs, use_cache=False).logits.squeeze(0)
    finally:
        hook.remove()
    return logits


def _tensor(indices: Tokens, device: torch.device) -> Tensor:
    return torch.from_numpy(indices).to(device, torch.int64)


def row_chunks(logits: Tensor) -> list[slice]:
    rows = max(1, CHUNK_LOGITS[logits.device.type] // logits.shape[1])
    return [slice(start, start + rows) for start in range(0, len(logits), rows)]


class _ChosenLogprobs(torch.autograd.Function):
    """Log-softmax at distinct (row, token) pairs in float32, without making a float32 copy of all the logits."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, rows: Tensor, chosen: Tensor, temperature: float) -> Tensor:
        normalisers = logits.new_empty(len(logits), dtype=torch.float32)
        for chunk in row_chunks(logits):
            normalisers[chunk] = torch.logsumexp(logits[chunk].float() / temperature, dim=-1)
        logprobs = logits[rows, chosen].float() / temperature - normalisers[rows]
        ctx.save_for_backward(logits, rows, chosen, logprobs)
        ctx.temperature = temperature
        return logprobs

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None, None]:
        logits, rows, chosen, logprobs = ctx.saved_tensors
        scales = upstream / ctx.temperature
        totals = scales.new_zeros(len(logits)).index_add_(0, rows, scales)
        gradient = torch.empty_like(logits)
        for chunk in row_chunks(logits):
            gradient[chunk] = torch.softmax(logits[chunk].float() / ctx.temperature, dim=-1).mul_(-totals[chunk, None])
        gradient[rows, chosen] = (scales - logprobs.exp() * totals[rows]).to(gradient.dtype)
        return gradient, None, None, None
