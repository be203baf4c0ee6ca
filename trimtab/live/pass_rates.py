"""Sums up the rewards of an evaluation, for each held-out set and for all of them."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean, stdev
from typing import Any, NamedTuple

from trimtab.data.held_out import MIN_SCORED_SHARE

MAX_FAILED_SHARE = 0.2
"""Which prompts fail depends on the responses, so a score with more failures can't be compared with another step's."""
COUNTS = ("prompts", "failed", "too_long", "unusable", "in_training")

Rewards = Sequence[float] | None
"""The rewards of the responses to one prompt, or None if they couldn't be had."""


class SetResult(NamedTuple):
    rewards: Sequence[Rewards]
    """One entry for each prompt that was sampled."""
    too_long: int = 0
    unusable: int = 0
    in_training: int = 0
    """How many of the scored prompts the run trains on too."""


def pass_at(k: int, responses: int, passed: int) -> float:
    """The chance that any of `k` responses passes, estimated without bias (Chen et al., arXiv 2107.03374)."""
    return 1 - math.comb(responses - passed, k) / math.comb(responses, k)


def summed_up(sets: Mapping[str, SetResult], samples: int, pass_reward: float) -> dict[str, Any]:
    """Each set counts alike in the overall figures. They are absent if a set has no score, as a mean of fewer sets
    couldn't be compared with those of other steps."""
    ks = sorted({samples, *(2**power for power in range(samples.bit_length()))})
    each_set = {name: _of_set(result, ks, pass_reward) for name, result in sets.items()}
    results = list(each_set.values())
    whole = all(result["prompts"] for result in results)
    errors = [result["reward_error"] for result in results]
    return {
        "reward_mean": fmean(result["reward_mean"] for result in results) if whole else None,
        "reward_error": None if None in errors else math.hypot(*errors) / len(errors),
        "pass_at": {str(k): fmean(result["pass_at"][str(k)] for result in results) for k in ks if whole},
        **{key: sum(result[key] for result in results) for key in COUNTS},
        "partial": any(result["partial"] for result in results),
    } | ({"sets": each_set} if len(sets) > 1 else {})


def _of_set(result: SetResult, ks: list[int], pass_reward: float) -> dict[str, Any]:
    scored = [rewards for rewards in result.rewards if rewards is not None]
    means = [fmean(rewards) for rewards in scored]
    failed = len(result.rewards) - len(scored)
    drawn = len(result.rewards) + result.too_long + result.unusable
    passed = [sum(reward >= pass_reward for reward in rewards) for rewards in scored]
    return {
        "reward_mean": fmean(means) if means else None,
        "reward_error": stdev(means) / math.sqrt(len(means)) if len(means) > 1 else None,
        "pass_at": {str(k): fmean(pass_at(k, ks[-1], count) for count in passed) for k in ks if scored},
        "prompts": len(scored),
        "failed": failed,
        "too_long": result.too_long,
        "unusable": result.unusable,
        "in_training": result.in_training,
        "partial": failed > MAX_FAILED_SHARE * len(result.rewards) or len(scored) < MIN_SCORED_SHARE * drawn,
    }


def figures_of(record: Mapping[str, Any]) -> dict[str, float | None]:
    """An evaluation's figures under flat names such as `gsm8k/pass@4`, for a step's record and the trackers."""
    figures = {"step": record["step"]}
    for prefix, result in {"": record, **{f"{name}/": each for name, each in record.get("sets", {}).items()}}.items():
        figures |= {f"{prefix}reward": result["reward_mean"], f"{prefix}reward_error": result.get("reward_error")}
        figures |= {f"{prefix}pass@{k}": share for k, share in result["pass_at"].items()}
        figures |= {f"{prefix}{key}": result[key] for key in (*COUNTS, "partial")}
    return figures
