"""The first and last scores of a live run, for its summary. Each pair was measured in one way."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from trimtab.records.comparable_scores import comparable_evals, comparable_since, first_reward
from trimtab.records.reading import iter_records


def score_figures(run: Path, step: int, last_rewards: Sequence[float]) -> dict[str, Any]:
    """`step` is the run's last, and `last_rewards` are those of its latest groups.

    `reward_last` is the mean of the last `train.target_window_groups` groups. The figures start afresh at
    `scores_since_step`, if a resume changed the measure. `eval_partial` says whether either held-out score is partial.
    """
    since = comparable_since(run)
    figures: dict[str, Any] = {"scores_since_step": since.any_step}
    if last_rewards:
        figures |= {"reward_first": first_reward(run), "reward_last": fmean(last_rewards)}
    if scores := comparable_evals(run):
        starts = {0, *(resume["step"] for resume in iter_records(run / "resumes.jsonl") if not resume["comparable"])}
        first = scores[0] if scores[0]["step"] in starts else {}
        last = scores[-1] if scores[-1]["step"] == step else {}
        figures |= {
            "eval_reward_first": first.get("reward_mean"),
            "eval_reward_last": last.get("reward_mean"),
            "eval_reward_error": last.get("reward_error"),
            "eval_pass_at": last.get("pass_at"),
            "eval_partial": bool(first.get("partial") or last.get("partial")),
        }
    return figures
