"""Compares real runs by their held-out reward, and says which of their settings differ."""

import contextlib
import math
import re
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np

from controller.model.fitting import Array
from trimtab.config.settings import read_settings
from trimtab.errors import InputError
from trimtab.monitoring.formatting import NORMAL_QUANTILE_95, with_error
from trimtab.records.comparable_scores import MOVES_HELD_OUT_SCORES, NAMED_BY
from trimtab.report.figures import Chart, Json, error_bars, line, numbers
from trimtab.report.findings import Finding
from trimtab.report.records import Evaluation
from trimtab.report.run import Run
from trimtab.report.scores import comparable_evaluations
from trimtab.report.spacing import spaced
from trimtab.report.words import listed

MEASURE = {*MOVES_HELD_OUT_SCORES, "model.chat_template", *chain(*NAMED_BY.values())}
"""Held-out scores aren't ranked if one of these keys differs."""
INPUTS_FOLDER = re.compile(r"(?<![^'\"])/[^'\"]*-inputs/(?=(data|code)_)")
"""Each job that was a dict has its own, and the files in it are named by their content."""
RUNS_NAMED = 6


def differing_settings(runs: Sequence[Run]) -> dict[str, list[str]]:
    """For each key of the jobs or the policies on which the runs differ, each run's value."""
    settings = [dict(_settings_of(run)) for run in runs]
    values = {
        key: [INPUTS_FOLDER.sub("", str(own.get(key, ""))) for own in settings] for own in settings for key in own
    }
    return {key: each for key, each in values.items() if len(set(each)) > 1}


def ranking(runs: Sequence[Run]) -> Finding | None:
    last = [(run, scores[-1]) for run in runs if (scores := _whole_scores(run))]
    if len(last) < 2:
        return None
    if keys := [key for key in differing_settings([run for run, _ in last]) if key in MEASURE]:
        return Finding("Held out", f"The runs' scores aren't ranked, since they differ in {listed(keys)}.")
    (winner, best), *others = sorted(last, key=lambda pair: -(pair[1].reward_mean or 0))
    sentences = [f"{winner.name} ended highest, at {_score(best)}."]
    for run, score in others[:RUNS_NAMED]:
        margin = NORMAL_QUANTILE_95 * math.hypot(best.reward_error or 0, score.reward_error or 0)
        is_clear = (best.reward_mean or 0) - (score.reward_mean or 0) > margin
        verdict = ", which is clearly lower" if is_clear else ", which is within the noise of that"
        has_errors = None not in (best.reward_error, score.reward_error)
        sentences.append(f"{run.name} ended at {_score(score)}{verdict if has_errors else ''}.")
    return Finding("Held out", " ".join([*sentences, "Another seed might rank them otherwise."]))


def held_out_charts(runs: Sequence[Run], colours: dict[str, str], points: int) -> list[Chart]:
    traces: dict[str, list[Json]] = {}
    for run in runs:
        scores = _whole_scores(run)
        if not (scores := [scores[index] for index in spaced(len(scores), points)]):
            continue
        rewards = np.array([score.reward_mean for score in scores])
        errors = error_bars((score.reward_error for score in scores), colours[run.name])
        for unit, spent in _spent(run).items():
            x = numbers(np.interp([score.step for score in scores], [0, *run.column("step")], [0, *spent]), 6)
            trace = line(run.name, x, rewards, colours[run.name]) | {"mode": "lines+markers"} | errors
            traces.setdefault(unit, []).append(trace)
    layout = {"hovermode": "closest", "showlegend": True}
    caption = "The bars are one standard error."
    return [Chart(f"Held-out reward by {unit}", caption, own, layout, over_time=False) for unit, own in traces.items()]


def _spent(run: Run) -> dict[str, Array]:
    """What the run had spent by each step. On CPU, a slot counts as a GPU."""
    width = dict(_settings_of(run)).get("cluster.gpus_per_slot", 1)
    gpus = (run.column("trainers") + run.column("samplers")) * (width if isinstance(width, int) else 1)
    hours = np.diff(run.time_s, prepend=0) / 3600
    return {"minutes": run.time_s / 60, "GPU-hours": np.nancumsum(gpus * hours), "groups": np.nancumsum(run.groups)}


def _whole_scores(run: Run) -> list[Evaluation]:
    scores = comparable_evaluations(run) if not run.simulated else []
    return [each for each in scores if each.reward_mean is not None and not each.partial]


def _score(score: Evaluation) -> str:
    return f"{with_error(score.reward_mean or 0, score.reward_error)} (step {score.step})"


def _settings_of(run: Run) -> Iterator[tuple[str, Any]]:
    for file, prefix in (("job.toml", ""), ("policy.toml", "policy: ")):
        with contextlib.suppress(InputError):
            for name, section in read_settings(run.path / file).items():
                if isinstance(section, dict):
                    yield from ((f"{prefix}{name}.{key}", value) for key, value in section.items())
