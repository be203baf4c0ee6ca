"""Turns one of verl's steps into the controller's signals. It only reads."""

import re
from collections import defaultdict
from collections.abc import Mapping
from statistics import fmean
from typing import Any

import torch

from trimtab.integrations.reward_gain import RewardGain
from trimtab.integrations.verl.internals import episode_of, group_of, rows_of
from trimtab.integrations.verl.job import VerlJob

METRICS = {
    "entropy": "actor/entropy",
    "grad_norm": "actor/grad_norm",
    "response_tokens_mean": "response_length/mean",
    "prompt_tokens": "prompt_length/mean",
}
STALENESS = "training/off_policy/trajectory_staleness_worst/mean"
HELD_OUT = re.compile(r"val-core/.*/mean@\d+")
WAITING = ("gen", "switch_wait")
ROWS_AT_ONCE = 256
"""The log-probabilities are padded in pieces of this many responses, so that the copies stay small."""


def step_signals(job: VerlJob, batch: Any, metrics: Mapping[str, Any], timers: Mapping[str, float]) -> dict[str, Any]:
    """Call this while the batch is still in verl's queue."""
    tags = {key: tag for key, tag in zip(batch.keys, batch.tags, strict=True) if not tag.get("is_padding")}
    rewards = dict(zip(tags, rows_of(batch, list(tags), ["rm_scores"])["rm_scores"].sum(dim=1).tolist(), strict=True))
    episodes = {episode_of(key): key for key in tags}
    groups = defaultdict(list)
    for key in episodes.values():
        groups[group_of(key)].append(rewards[key])
    signals = {name: metrics.get(key) for name, key in METRICS.items()} | _times(job, batch, timers)
    signals["rewards"] = [fmean(group) for group in groups.values()]
    signals["groups"] = len(groups)
    signals["equal_groups"] = sum(min(group) == max(group) for group in groups.values())
    if job.is_asynchronous:
        signals["staleness"] = max(0.0, metrics[STALENESS])
    if job.has_stale_logprobs and len(episodes) == len(tags):
        signals |= _gain(batch, tags, rewards, version=metrics["training/global_step"] - 1)
    return signals


def held_out_reward(metrics: Mapping[str, Any]) -> float | None:
    """The mean of verl's main score on each of its validation sets."""
    scores = [score for key, score in metrics.items() if HELD_OUT.fullmatch(key)]
    return fmean(scores) if scores else None


def _times(job: VerlJob, batch: Any, timers: Mapping[str, float]) -> dict[str, float]:
    step_s = timers["step"] - timers.get("save_checkpoint", 0.0)
    sync_s = timers.get("update_weights", 0.0)
    waiting_s = sum(timers.get(name, 0.0) for name in WAITING)
    times = {"step_s": step_s, "sync_s": sync_s, "train_s": max(0.0, step_s - sync_s - waiting_s)}
    if job.samplers:  # a batch's prompts are sent together, so the samplers work until its slowest one is done
        episodes = rows_of(batch, batch.keys, ["metrics"])["metrics"]
        slowest_s = max(each["generate_sequences"] for each in episodes)
        times["sample_s"] = min(step_s - sync_s, max(slowest_s, waiting_s))
    return times


def _gain(batch: Any, tags: Mapping[str, Any], rewards: Mapping[str, float], version: int) -> dict[str, Any]:
    """`old_log_probs` are those of the weights at the step's start, which no update on these groups has changed."""
    gain = RewardGain()
    keys = list(tags)
    for start in range(0, len(keys), ROWS_AT_ONCE):
        some = keys[start : start + ROWS_AT_ONCE]
        rows = rows_of(batch, some, ["old_log_probs", "rollout_log_probs", "loss_mask"]).to_padded_tensor()
        lags = version - _token_versions([tags[key] for key in some], rows["loss_mask"].shape[1])
        gain.add(
            rows["old_log_probs"],
            rows["rollout_log_probs"],
            rows["loss_mask"],
            [rewards[key] for key in some],
            lag=lags.clamp(min=0),
            groups=[group_of(key) for key in some],
        )
    return gain.take()


def _token_versions(tags: list[Any], width: int) -> torch.Tensor:
    """verl keeps a response's first and last version. The tokens are taken to be spread evenly over those between."""
    first, last, lengths = (
        torch.tensor([tag[key] for tag in tags])[:, None]
        for key in ("min_global_steps", "max_global_steps", "response_len")
    )
    return torch.minimum(first + torch.arange(width) * (last - first + 1) // lengths.clamp(min=1), last)
