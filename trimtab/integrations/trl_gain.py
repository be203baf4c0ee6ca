"""Measures the gain in a `GRPOTrainer` whose generation serves several steps, from the passes that it makes anyway.

TRL shuffles a generation's completions among those steps. So a stale completion has often had others of its group
trained on, and the model has fitted that prompt, which reads as a gain. Only the groups that no update has met count.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from accelerate.utils import gather_object
from numpy.typing import NDArray
from torch import Tensor

from trimtab.integrations.trl_internals import OLD_LOGPROBS, TOKEN_LOGPROBS
from trimtab.integrations.wrapping import wrap
from trimtab.own_packages import own_package

with own_package("trainer", __name__):
    from trainer.gain import advantage_weights, gain_terms, measured_gain

ROWS = "trimtab_rows"
"""The key of each completion's number, which TRL shuffles and splits along with the rest of a generation."""
FEWEST_GROUPS = 8
"""Fewer groups don't show their own standard error."""


class Untrained(NamedTuple):
    weights: NDArray[np.float64]
    sampled_at: int


def can_measure_gain(trainer: Any) -> bool:
    """The completions must be whole draws from the distribution that the log-probabilities describe."""
    args = trainer.args
    is_filtered = args.top_p < 1 or args.top_k or args.min_p or args.repetition_penalty != 1 or args.generation_kwargs
    is_stale = args.steps_per_generation > args.gradient_accumulation_steps
    return is_stale and not is_filtered and not args.mask_truncated_completions and hasattr(trainer, TOKEN_LOGPROBS)


class GrpoGain:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._group_size: int = trainer.num_generations
        self._groups = 0
        self._untrained: dict[int, Untrained] = {}
        self._logprobs: Tensor | None = None
        self._terms: list[tuple[int, NDArray[np.float64] | None]] = []
        """For each of this step's completions on this rank, its group and, if it counts, its terms of the gain."""
        wrap(trainer, TOKEN_LOGPROBS, self._keep_logprobs)
        wrap(trainer, "compute_loss", self._compute_loss)

    def generated(self, output: dict[str, Any], rewards: Tensor) -> None:
        """`output` is this rank's part of a generation, and `rewards` has a row for each group of all ranks."""
        count = len(output["completion_ids"])
        first = self._groups * self._group_size + self._trainer.accelerator.process_index * count
        output[ROWS] = torch.arange(first, first + count, device=output["completion_ids"].device)
        for group, row in enumerate(rewards.tolist(), self._groups):
            if np.isfinite(row).all():
                self._untrained[group] = Untrained(np.array(advantage_weights(row)), self._trainer.state.global_step)
        self._groups += len(rewards)

    def take(self) -> dict[str, float]:
        """All ranks call this after each update. A group's completions in this step stand for the whole group."""
        own, self._terms = self._terms, []
        by_group = defaultdict(list)
        for group, terms in gather_object(own):
            self._untrained.pop(group, None)
            if terms is not None:
                by_group[group].append(terms)
        if len(by_group) < FEWEST_GROUPS:
            return {}
        gain = measured_gain([self._group_size * np.mean(rows, axis=0) for rows in by_group.values()], len(by_group))
        return gain._asdict() if gain else {}

    def _keep_logprobs(self, method: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        result = method(*arguments, **named)
        if self._logprobs is None:
            self._logprobs = result[0].detach()
        return result

    def _compute_loss(self, method: Callable[..., Any], model: Any, inputs: Any, *arguments: Any, **named: Any) -> Any:
        self._logprobs = None
        loss = method(model, inputs, *arguments, **named)
        for index, row in enumerate(inputs[ROWS].tolist() if ROWS in inputs else ()):
            group, place = divmod(row, self._group_size)
            self._terms.append((group, self._terms_of(inputs, index, self._untrained.get(group), place)))
        return loss

    def _terms_of(self, inputs: Any, index: int, group: Untrained | None, place: int) -> NDArray[np.float64] | None:
        if group is None or self._logprobs is None or OLD_LOGPROBS not in inputs:
            return None
        lag = self._trainer.state.global_step - group.sampled_at
        if lag < 1:
            return None
        generated = inputs["completion_mask"][index].bool()
        if "tool_mask" in inputs:
            generated = generated & inputs["tool_mask"][index].bool()
        log_ratios = (self._logprobs[index].float() - inputs[OLD_LOGPROBS][index].float())[generated].cpu().numpy()
        tokens = len(log_ratios)
        terms: NDArray[np.float64]
        (terms,) = gain_terms(log_ratios, np.full(tokens, lag), np.array([tokens]), group.weights[[place]])
        return terms
