"""Says which of a run's scores may be compared with its latest, since a resume can change how they are measured."""

from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from trimtab.records.reading import iter_records
from trimtab.records.recorded_steps import iter_steps

FIRST_GROUPS = 64

MOVES_EVERY_SCORE = {
    *("reward", "environment", "tokenizer", "chat template", "reward.weights"),
    *("data.system_prompt", "data.apply_chat_template", "data.chat_template_kwargs", "data.max_prompt_tokens"),
    *("environment.max_turns", "environment.max_turn_tokens", "environment.max_observation_tokens"),
    *("rollout.max_tokens", "rollout.temperature", "rollout.stop"),
}
MOVES_TRAINING_REWARDS = {*MOVES_EVERY_SCORE, "data", "data.keep_unanswered"}
MOVES_HELD_OUT_SCORES = {
    *MOVES_EVERY_SCORE,
    "held-out set",
    *(f"eval.{key}" for key in ("max_prompts", "temperature", "top_p", "top_k")),
}
NAMED_BY = {
    "reward": ("reward.function", "reward.functions"),
    "environment": ("environment.tools", "environment.factory", "environment.agent"),
    "held-out set": ("eval.path", "eval.subset", "eval.split", "eval.sets"),
}
"""The keys that name each thing. They are all that there is to go by if a checkpoint has no fingerprints."""


class Since(NamedTuple):
    """Where the comparable scores begin."""

    step: int = 0
    """Training rewards are comparable after this step."""
    evals: int = 0
    """How many records of `evals.jsonl` to leave out."""
    any_step: int = 0
    """The step of the latest change to either."""


def comparable_since(run: Path) -> Since:
    since = Since()
    for resume in iter_records(run / "resumes.jsonl"):
        if not resume["comparable"]:
            step = since.step if resume.get("training_comparable") else resume["step"]
            evals = since.evals if resume.get("held_out_comparable") else resume.get("evals", 0)
            since = Since(step, evals, resume["step"])
    return since


def comparable_evals(run: Path) -> list[dict[str, Any]]:
    """Returns the evaluations that have a score, and that were made in the same way as the latest."""
    records = islice(iter_records(run / "evals.jsonl"), comparable_since(run).evals, None)
    return [record for record in records if record["reward_mean"] is not None]


def first_reward(run: Path) -> float | None:
    """Returns the mean reward of the starting weights: that of the first steps, whose groups those weights all began.

    A longer window would have less noise, but would count what the model had learnt by its end.
    """
    start = comparable_since(run).step
    total = 0.0
    groups = 0.0
    for record in iter_steps(run / "steps.jsonl", ("step", "reward_mean", "staleness_mean", "groups")):
        if record.step <= start or record.reward_mean is None:
            continue
        oldest_lag = record.step - 1 - start
        has_later_groups = (record.number("staleness_mean") or 0) < oldest_lag
        if groups and (groups >= FIRST_GROUPS or has_later_groups):
            break
        weight = record.number("groups") or 1
        total += weight * record.reward_mean
        groups += weight
    return total / groups if groups else None
