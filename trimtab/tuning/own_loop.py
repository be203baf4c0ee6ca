"""Tunes from the run folder of a user's own loop. Nothing can simulate such a loop, so there is no search."""

from pathlib import Path

from controller.policy import Policy
from trimtab.config.settings import read_settings, validated
from trimtab.errors import InputError
from trimtab.integrations.own_loop.description import LoopFile
from trimtab.records.reading import summary_of_ended_run
from trimtab.records.recorded_steps import OUTLINE, iter_steps
from trimtab.tuning.past_run import PastRun
from trimtab.tuning.warm_start import warm_start_of

FEWEST_STEPS = 4
FIELDS = tuple(field for field in OUTLINE if field != "ess")
"""A loop may have reported an impossible ESS or engine timing, and a warm start needs neither."""


def is_own_loop(path: Path) -> bool:
    return (path / "job.toml").is_file() and "loop" in read_settings(path / "job.toml")


def tune_own_loop(folder: Path, base: Policy) -> tuple[Policy, str]:
    """Return a policy that starts where the run ended, with the rate that its drift supports, and a sentence on it."""
    loop = validated(LoopFile, read_settings(folder / "job.toml"), str(folder)).loop
    summary_of_ended_run(folder)  # refuses a run that is still going, or of a later format
    steps = list(iter_steps(folder / "steps.jsonl", FIELDS))
    if len(steps) < FEWEST_STEPS:
        raise InputError(f"{folder} is too short to tune from: it needs {FEWEST_STEPS} steps")
    name = f"the run {folder.resolve().name}"
    run = PastRun(name, loop.setting, steps, None, tuple(loop.knobs), loop.max_rate_scale)
    warm = warm_start_of(run, base)
    rate = f", at {warm.rate_factor:.2g} times its first learning rate" if warm.changes_rate else ""
    return (
        warm.policy,
        f"This is a warm start from your own loop, which no trial has checked. It starts where that ended{rate}.",
    )
