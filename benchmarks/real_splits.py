"""The performance model against a real sweep of the GPU split: `python -m benchmarks.real_splits SLIME_SPLITS_CSV`.

The sweep is slime's, with Qwen3-0.6B (mjacob1002/slime, 1404de5). The model is fitted to the run with one sampler and
to one other, and predicts the step time of the rest. Each run's first step is left out, as it includes start-up.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.command_line import run_command
from benchmarks.tables import print_table
from controller.knobs import Knobs
from controller.model.costs import Costs
from controller.model.latency import LatencyCurve
from controller.model.pipeline import Prediction, predict
from controller.model.search import settings_of
from controller.model.workload import Workload
from trimtab.config.profile import load_profile
from trimtab.simulation.lognormal import lognormal_lengths

GROUPS = 32
GROUP_SIZE = 8
MAX_TOKENS = 8092
PROMPT_TOKENS = 150
LENGTH_SIGMA = (0.8, 0.5)
"""These two are assumed. The spreads are a scenario's defaults."""


def workload_with(mean_tokens: float) -> Workload:
    options = (lognormal_lengths(mean, *LENGTH_SIGMA, GROUP_SIZE, MAX_TOKENS) for mean in np.geomspace(5e3, 3e4, 100))
    return Workload(GROUP_SIZE, PROMPT_TOKENS, min(options, key=lambda lengths: abs(lengths.mean - mean_tokens)))


def predicted(costs: Costs, work: Workload, trainers: int, samplers: int, limit: int) -> Prediction:
    knobs = Knobs(trainers, GROUPS, limit, GROUPS * GROUP_SIZE, lending=int(not samplers))
    return predict(costs, work, trainers + samplers, settings_of(knobs))


def fitted(runs: pd.DataFrame, work: Workload) -> Costs:
    """Two terms of the latency curve are fitted to `rollout_s`, which is the time to sample a whole batch."""
    tokens = GROUPS * GROUP_SIZE * (PROMPT_TOKENS + work.lengths.mean)
    lend_s = load_profile("h100-qwen3-8b").costs().lend_s
    costs = Costs(LatencyCurve(0, 0, 0), 0, 1e12, 0, runs.train_s.mean() / tokens, 0, runs.sync_s.mean(), 0, lend_s)

    def rollouts_s(base_s: float, kv_token_s: float) -> np.ndarray:
        tried = replace(costs, latency=LatencyCurve(base_s, 0, kv_token_s))
        alone = [predicted(tried, work, 1, samplers, limit=0) for samplers in runs.index]
        return np.array([each.step_s[0] - each.trainer_s[0] for each in alone])

    terms = np.array([3e-3, 3e-8])
    for _ in range(8):  # Newton's method
        now = rollouts_s(*terms)
        slopes = np.transpose([(rollouts_s(*terms * (1 + 0.01 * axis)) - now) / 0.01 for axis in np.eye(2)])
        terms *= (1 + np.linalg.solve(slopes, runs.rollout_s.to_numpy() - now)).clip(0.3, 3)
    return replace(costs, latency=LatencyCurve(terms[0], 0, terms[1]))


def main(csv: Path) -> None:
    """slime samples one batch while it trains on the one before, which is nearest to a staleness limit of 1."""
    steps = pd.read_csv(csv).query("step > 0")
    split, colocated = (
        steps[steps.layout == name].groupby("samplers").mean(numeric_only=True) for name in ("async", "colocated")
    )
    rows = []
    for other in split.index[1:]:
        known = split.loc[[1, other]]
        work = workload_with(known.response_mean.mean())
        costs = fitted(known, work)
        errors = [predicted(costs, work, 1, count, 1).step_s[0] / split.step_s[count] - 1 for count in split.index]
        errors += [
            predicted(costs, work, count, 0, 0).step_s[0] / colocated.step_s[count] - 1 for count in colocated.index
        ]
        rows.append([f"1 and {other}", *(f"{error:+.0%}" for error in errors)])
    columns = [*(f"1:{count}" for count in split.index), *(f"{count} colocated" for count in colocated.index)]
    print_table(["fitted to samplers", *columns], rows)


if __name__ == "__main__":
    run_command(__doc__, main)
