"""The forward passes that measure how far the model has moved, as `distance.py` describes. All ranks join each one."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from trainer.distance import Response, Start
from trainer.logprobs import row_chunks, token_logits
from trainer.packing import plan_for_teams
from trainer.shards import free_gathered_weights
from trainer.team import Team
from trainer.tree_attention import takes_trees

KEPT_CHOICES = 2**17
"""The sampled tokens that are kept, over all positions. Each takes 12 bytes."""


class Passes(NamedTuple):
    budget_tokens: int
    team_size: int
    team: Team
    """This rank's team. A rank that is left over has none of that size."""


@torch.no_grad()
def mark_start(model: Any, responses: list[Response], temperature: float, passes: Passes) -> Start:
    positions = sum(int(response.compared.sum()) for response in responses)
    shape = positions, KEPT_CHOICES // positions
    choices = torch.zeros(shape, dtype=torch.int32, device=model.device)
    logprobs = torch.zeros(shape, device=model.device)
    weights = torch.zeros(shape, device=model.device)
    draws = torch.Generator(model.device).manual_seed(dist.get_rank())
    for rows, distributions in _own_distributions(model, responses, temperature, passes):
        count = min(shape[1], distributions.shape[1])
        chosen, their_weights = _priority_sample(distributions, count, draws)
        choices[rows, :count] = chosen.int()
        logprobs[rows, :count] = distributions.gather(1, chosen)
        weights[rows, :count] = their_weights
    for table in (choices, logprobs, weights):
        dist.all_reduce(table)  # each row was filled by one rank
    used = weights.any(dim=0)
    return Start(responses, temperature, *(table[:, used].cpu().numpy() for table in (choices, logprobs, weights)))


@torch.no_grad()
def kl_from(start: Start, model: Any, passes: Passes) -> float | None:
    """Returns None if the model's outputs aren't finite."""
    choices = torch.tensor(start.choices, dtype=torch.int64, device=model.device)
    logprobs = torch.tensor(start.logprobs, device=model.device)
    weights = torch.tensor(start.weights, device=model.device)
    total = torch.zeros((), dtype=torch.float64, device=model.device)
    for rows, distributions in _own_distributions(model, start.responses, start.temperature, passes):
        terms = weights[rows] * (logprobs[rows] - distributions.gather(1, choices[rows]))
        total += terms[weights[rows] > 0].double().sum()
    dist.all_reduce(total)
    kl = float(total) / len(choices)
    return max(0.0, kl) if math.isfinite(kl) else None


def _priority_sample(logprobs: Tensor, count: int, draws: torch.Generator) -> tuple[Tensor, Tensor]:
    """Draw distinct tokens for each row, with weights that make a weighted sum an unbiased expectation.

    This is priority sampling. A likely token is always drawn, and its weight is its probability. So a vocabulary of at
    most `count` tokens gives the exact expectation.
    """
    uniform = 1 - torch.rand(logprobs.shape, generator=draws, device=logprobs.device)
    priorities = torch.nn.functional.pad(logprobs - uniform.log(), (0, 1), value=-math.inf)
    highest = priorities.topk(count + 1)
    chosen = highest.indices[:, :count].clamp(max=logprobs.shape[1] - 1)
    threshold = highest.values[:, count:]
    weights = torch.maximum(logprobs.gather(1, chosen), threshold).exp()
    return chosen, weights * highest.values[:, :count].isfinite()


def _own_distributions(
    model: Any, responses: list[Response], temperature: float, passes: Passes
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield this rank's positions, a few at a time: their numbers, and the log-probability of every token at each."""
    counts = [int(response.compared.sum()) for response in responses]
    rows_of = np.split(np.arange(sum(counts)), np.cumsum(counts)[:-1])
    lengths = [[len(response.tokens)] for response in responses]
    size = passes.team_size
    plans = plan_for_teams(lengths, dist.get_world_size(), size, passes.budget_tokens, padded=not takes_trees(model))
    for indices in plans[dist.get_rank() // size]:
        if not indices:  # take part in the other ranks' collectives
            token_logits(model, [np.zeros(2, np.int32)], [np.ones(1, np.bool_)])
            continue
        own = [responses[index] for index in indices]
        tokens = [each.tokens for each in own]
        logits, is_own = token_logits(model, tokens, [each.compared for each in own], passes.team)
        rows = torch.from_numpy(np.concatenate([rows_of[index] for index in indices])[is_own]).to(model.device)
        for chunk in row_chunks(logits):
            yield rows[chunk], torch.log_softmax(logits[chunk].float() / temperature, dim=-1)
        del logits
    free_gathered_weights(model)
