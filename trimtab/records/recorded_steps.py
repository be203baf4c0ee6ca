"""Reads a run's steps for calibration and tuning, in bounded memory for each step."""

import random
from pathlib import Path
from typing import Any

from controller.knobs import Knobs
from trimtab.records.run_folder import iter_records

Step = dict[str, Any]

WHOLE_BYTES = 16e6
"""About so much of a file is kept whole. That is thousands of steps, or a few million response lengths."""
OUTLINE = (
    *Knobs._fields,
    *("step", "time_s", "interval_s", "samplers", "kv_capacity_tokens", "collapsed", "rollbacks"),
    *("groups", "skipped_groups", "taught_groups", "updated", "grad_norm", "reward_mean"),
    *("learning_rate", "schedule_scale", "entropy", "kl_by_lag", "update_kl", "staleness_mean"),
    *("ess", "noise_signal", "noise_variance"),
)
"""The fields that every step keeps: its knobs, and what it learnt."""


def read_steps(path: Path) -> list[Step]:
    """Every step of a `steps.jsonl`. In a large file, only the first and a random sample keep all of their fields."""
    share = WHOLE_BYTES / max(1, path.stat().st_size) if path.exists() else 1.0
    draws = random.Random(0)
    steps: list[Step] = []
    for step in iter_records(path):
        whole = not steps or draws.random() < share
        steps.append(step if whole else {key: step[key] for key in OUTLINE if key in step})
    return steps


def taught_groups(step: Step) -> int:
    """The groups whose rewards moved the weights. A record that doesn't count them may still show that none did."""
    counted: int | None = step.get("taught_groups")
    if counted is not None:
        return counted
    if step.get("updated") is False or step.get("grad_norm") == 0 or (step.get("update_kl") or [None])[0] == 0:
        return 0
    groups: int = step.get("groups") or step.get("batch_groups") or 1
    return max(0, groups - (step.get("skipped_groups") or 0))
