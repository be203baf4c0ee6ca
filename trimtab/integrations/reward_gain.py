"""Measures how much a step raised the expected reward, in any torch loop. Users import it from `integrations.torch`."""

from collections import defaultdict
from collections.abc import Hashable
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from trimtab.errors import InputError
from trimtab.own_packages import own_package

with own_package("trainer", __name__):
    from trainer.ess import WeightSums, pooled, sums_by_lag
    from trainer.gain import advantage_weights, gain_terms, measured_gain

Item = TypeVar("Item")


class Responses(NamedTuple):
    """A micro-batch. The first two arrays cover its generated tokens, end to end, and the rest its responses."""

    log_ratios: NDArray[np.float64]
    lags: NDArray[np.int64]
    lengths: NDArray[np.int64]
    rewards: list[float]
    groups: list[Hashable]


class RewardGain:
    """Compares each stale response's probability now with that under the weights that sampled it.

        for batch in micro_batches:
            logprobs = logprobs_of(batch)
            gain.add(logprobs, batch.sampler_logprobs, batch.mask, batch.rewards, lag=version - batch.version)
            loss_of(logprobs, batch).backward()
        controller.step(step_s=..., **gain.take())

    Add a group only if no update has been trained on any of its responses yet. The model has fitted a group that it was
    trained on, which reads as a gain even when nothing was learnt. So with several epochs add only the first, and with
    several updates a batch keep each group within one update. Add the groups whose rewards are all equal too.

    The responses must be drawn from the model's whole distribution, without top-k or top-p.
    """

    def __init__(self, process_group: dist.ProcessGroup | None = None) -> None:
        """The default is all ranks. If some have the same responses, as in tensor parallelism, pass the others."""
        self._process_group = process_group
        self._added: list[Responses] = []

    def add(
        self, logprobs: Tensor, sampler_logprobs: Tensor, mask: Tensor, rewards: Any, *, lag: Any, groups: Any = None
    ) -> None:
        """Add a micro-batch. This changes no tensor and keeps no graph.

        Args:
            logprobs: Each token's log-probability under the present weights, with a padded row for each response.
            sampler_logprobs: The same under the weights that sampled it, at the same temperature.
            mask: True where the model generated the token.
            rewards: The raw rewards, with a row for each group, in the order of the responses.
            lag: The updates since the sampling: one number, one for each response, or one for each token.
            groups: If a group is split among micro-batches or ranks, an id of each response's group, which must be the
                same on every rank. `rewards` then has one number for each response.
        """
        shapes = [tuple(each.shape) for each in (logprobs, sampler_logprobs, mask)]
        if len(set(shapes)) > 1 or logprobs.dim() != 2:
            raise InputError(
                f"logprobs, sampler_logprobs and mask have the shapes {shapes}, but should all be (responses, tokens)"
            )
        values = _array(rewards).astype(np.float64)
        ids = self._ids_of_rows(values) if groups is None else _array(groups).ravel().tolist()
        if not values.size == len(ids) == len(logprobs):
            given = f"{values.size} rewards" if groups is None else f"{values.size} rewards and {len(ids)} groups"
            raise InputError(f"there are {len(logprobs)} responses, but {given}; give one for each response")
        values[np.isinf(values)] = np.nan
        generated = _array(mask).astype(bool)
        lags = _token_lags(lag, generated)
        log_ratios = _array(logprobs)[generated] - _array(sampler_logprobs)[generated]
        self._added.append(Responses(log_ratios, lags, generated.sum(axis=1), values.ravel().tolist(), ids))

    def take(self) -> dict[str, Any]:
        """Return the signals of all that was added since the last call. All ranks call this together, once a step.

        They are `kl_by_lag` and, if enough of the tokens are stale, `reward_gain`, `reward_gain_error` and
        `drift_loss`. A reward or a log-probability that is NaN leaves the gain out.
        """
        added, self._added = self._added, []
        scored = [pair for each in added for pair in zip(each.groups, each.rewards, strict=True)]
        rewards_of: dict[Hashable, list[float]] = defaultdict(list)
        places = []
        for rank, pairs in enumerate(self._from_all_ranks(scored)):
            for group, reward in pairs:
                if rank == self._rank():
                    places.append(len(rewards_of[group]))
                rewards_of[group].append(reward)
        weights_of = {group: advantage_weights(rewards) for group, rewards in rewards_of.items()}
        weights = np.array([weights_of[group][place] for (group, _), place in zip(scored, places, strict=True)])

        by_group: dict[Hashable, Any] = defaultdict(float)
        by_lag = defaultdict(list)
        for terms, sums in self._from_all_ranks(_summed(added, weights)):
            for group, row in terms.items():
                by_group[group] += row
            for lag, part in sums.items():
                by_lag[lag].append(WeightSums(*part))
        totals = {lag: pooled(parts) for lag, parts in by_lag.items()}
        kl_by_lag = {lag: (sums.tokens, sums.kl) for lag, sums in totals.items() if np.isfinite(sums.total)}
        gain = measured_gain(list(by_group.values()), len(rewards_of))
        return ({"kl_by_lag": kl_by_lag} if kl_by_lag else {}) | (gain._asdict() if gain else {})

    def _ids_of_rows(self, rewards: NDArray[np.float64]) -> list[Hashable]:
        if rewards.ndim != 2:
            raise InputError(
                f"rewards has the shape {rewards.shape}, but should be (groups, responses in a group); "
                "or else give each response's group as `groups`"
            )
        return [(self._rank(), len(self._added), row) for row, group in enumerate(rewards) for _ in group]

    def _rank(self) -> int:
        return dist.get_rank(self._process_group) if dist.is_initialized() else 0

    def _from_all_ranks(self, own: Item) -> list[Item]:
        if not dist.is_initialized():
            return [own]
        everyones = [own] * dist.get_world_size(self._process_group)
        dist.all_gather_object(everyones, own, self._process_group)
        return everyones


def _summed(
    added: list[Responses], weights: NDArray[np.float64]
) -> tuple[dict[Hashable, Any], dict[int, tuple[Any, ...]]]:
    """This rank's terms of the gain for each group, and its sums of importance weights for each lag."""
    if not added:
        return {}, {}
    log_ratios = np.concatenate([each.log_ratios for each in added])
    lags = np.concatenate([each.lags for each in added])
    lengths = np.concatenate([each.lengths for each in added])
    groups = [group for each in added for group in each.groups]
    by_group: dict[Hashable, Any] = defaultdict(float)
    for group, row in zip(groups, gain_terms(log_ratios, lags, lengths, weights), strict=True):
        by_group[group] += row
    return by_group, {lag: tuple(sums) for lag, sums in sums_by_lag(log_ratios, lags).items()}


def _token_lags(lag: Any, generated: NDArray[np.bool_]) -> NDArray[np.int64]:
    given = _array(lag)
    if given.shape not in ((), generated.shape[:1], generated.shape):
        raise InputError(
            f"lag has the shape {given.shape}, but should be a number, {generated.shape[:1]} or {generated.shape}"
        )
    lags = np.broadcast_to(given[:, None] if given.ndim == 1 else given, generated.shape)[generated]
    if len(wrong := lags[(lags < 0) | (lags != lags.round())]):
        raise InputError(f"lag has the value {wrong[0]}, but should count updates: the version now less the sampler's")
    return lags.astype(np.int64)


def _array(values: Any) -> NDArray[Any]:
    if not isinstance(values, Tensor):
        return np.asarray(values)
    return values.detach().cpu().to(torch.float64 if values.is_floating_point() else values.dtype).numpy()
