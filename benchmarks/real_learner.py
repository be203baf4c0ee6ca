"""The shipped policies on the numpy learners: `python -m benchmarks.real_learner [TASK ...]`.

Times are simulated minutes to the held-out target. The baselines' settings are slow to find, so they are stored beside
the proving ground's runs. Delete a task's file there to search again.
"""

import json
import math
import sys
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise
from operator import itemgetter
from statistics import fmean, geometric_mean, median_low
from typing import Annotated, Any, NamedTuple

from typer import Argument

from benchmarks.command_line import run_command
from benchmarks.proving_runs import RESULTS
from benchmarks.runs import EXAMPLES
from benchmarks.tables import print_table
from controller.knobs import KNOBS, Knobs
from trimtab.config.policy_file import load_policy
from trimtab.monitoring.formatting import NORMAL_QUANTILE_95
from trimtab.records.step_record import StepRecord
from trimtab.simulation.baseline_search import SEARCH_SEED, SWEPT_CEILING, Choice, best_choice, fixed_hours
from trimtab.simulation.baselines import Fixed
from trimtab.simulation.records import Records
from trimtab.simulation.scenario import Scenario, load_scenario
from trimtab.simulation.simulate import simulate

SEEDS = range(5)
TASKS = ("dense", "sparse", "noisy", "long", "mixed")
EQUAL_TIME = 2.0
"""Final rewards are compared at this multiple of the time that the best swept settings need for the target."""
WINDOW_STEPS = 10


def scenario_of(task: str, *overrides: str) -> Scenario:
    return load_scenario(EXAMPLES / f"learners/{task}.toml", overrides)


def baselines(task: str) -> tuple[Choice, Choice]:
    """The best fixed settings at the job's rate, and with a swept one.

    The search is local, so it may also start where `default` settles, and from a bold rate and limit. It is made with
    and without lending.
    """
    path = RESULTS / f"numpy-{task}.json"
    if not path.exists():
        scenario = scenario_of(task)
        _, steps = run(scenario, "default", SEARCH_SEED)
        settled = Knobs(*(median_low(getattr(step, knob) for step in steps) for knob in KNOBS))
        found: dict[str, list[tuple[Choice, float]]] = {"static": [], "swept": []}
        for lending, family in enumerate(("async", "lending")):
            static, hours = best_choice(scenario, family, [Choice(settled._replace(lending=lending))])
            bold = Choice(static.knobs._replace(max_staleness=SWEPT_CEILING), 2.0)
            found["static"].append((static, hours))
            found["swept"].append(best_choice(scenario, family, [static, bold], swept=True))
        path.write_text(json.dumps({kind: min(each, key=itemgetter(1))[0] for kind, each in found.items()}) + "\n")
    static, swept = (Choice(Knobs(*knobs), *rest) for knobs, *rest in json.loads(path.read_text()).values())
    return static, swept


def run(scenario: Scenario, policy: str, seed: int) -> tuple[dict[str, Any], list[StepRecord]]:
    records = Records()
    return simulate(scenario, load_policy(policy), seed, [records]), records.steps


class Score(NamedTuple):
    hours: float
    final_reward: float


def autopilot(task: str, rate: float, ending: list[str], seed: int) -> Score:
    """One run gives both figures, unless it misses the target by the time of the final reward."""
    settings = f"learner.learning_rate={rate}", f"staleness_ceiling={SWEPT_CEILING}"
    summary, steps = run(scenario_of(task, *settings, *ending), "autopilot", seed)
    target = scenario_of(task).learner.target_reward
    for before, after in pairwise(steps):
        if after.held_out_reward >= target:
            late_share = (after.held_out_reward - target) / (after.held_out_reward - before.held_out_reward)
            return Score((after.time_s - late_share * after.interval_s) / 3600, summary["held_out_reward"])
    return Score(run(scenario_of(task, *settings), "autopilot", seed)[0]["hours"], summary["held_out_reward"])


def gain_cells(runs: list[list[StepRecord]]) -> list[str]:
    """The summed gain over the true one, and how often the 95% interval of ten steps covers their true gain.

    A step's gain describes the steps since its batch was sampled, so the truth is taken over those same steps.
    """
    ratios = []
    covered = []
    for steps in runs:
        rewards = [step.held_out_reward for step in steps]
        ratios.append((steps[-1].reward_gain_sum or 0) / (rewards[-2] - rewards[0]))
        errors = []
        for index, step in enumerate(steps):
            lags = {lag: tokens for lag, (tokens, _) in step.kl_by_lag.items() if lag}
            if step.reward_gain is not None and max(lags) < index:
                rises = [(rewards[index - 1] - rewards[index - 1 - lag]) / lag for lag in lags]
                errors.append((step.reward_gain - fmean(rises, list(lags.values())), step.reward_gain_error))
        for first in range(0, len(errors) - WINDOW_STEPS + 1, WINDOW_STEPS):
            misses, margins = zip(*errors[first : first + WINDOW_STEPS], strict=True)
            covered.append(abs(sum(misses)) <= NORMAL_QUANTILE_95 * math.hypot(*margins))
    return [f"{min(ratios):.2f} to {max(ratios):.2f}", f"{sum(covered)} of {len(covered)}"]


def row_for(task: str) -> list[Any]:
    static, swept = baselines(task)
    scenario = scenario_of(task)
    static_hours = geometric_mean(fixed_hours(scenario, static, seed) for seed in SEEDS)
    swept_hours = geometric_mean(fixed_hours(scenario, swept, seed) for seed in SEEDS)
    summaries, steps = zip(*(run(scenario, "default", seed) for seed in SEEDS), strict=True)
    default_hours = geometric_mean(summary["hours"] for summary in summaries)
    row = [task, f"{60 * static_hours:.1f}", f"{static_hours / default_hours:.2f}", f"{60 * swept_hours:.1f}"]

    ending = ["learner.target_reward=0.9999", f"learner.max_hours={EQUAL_TIME * swept_hours}"]
    to_the_end = scenario_of(task, f"staleness_ceiling={SWEPT_CEILING}", *ending)
    swept_reward = fmean(Fixed(to_the_end, seed, *swept).run()["held_out_reward"] for seed in SEEDS)
    for factor in (0.1, 10):
        rate = scenario.learner.learning_rate * swept.rate_factor * factor
        hours, rewards = zip(*(autopilot(task, rate, ending, seed) for seed in SEEDS), strict=True)
        row.append(f"{geometric_mean(hours) / swept_hours:.2f}, {fmean(rewards) - swept_reward:+.3f}")
    row += gain_cells(list(steps))
    print(*row, sep=" | ", file=sys.stderr, flush=True)
    return row


def main(tasks: Annotated[list[str] | None, Argument()] = None) -> None:
    with ProcessPoolExecutor() as pool:
        rows = list(pool.map(row_for, tasks or TASKS))
    baseline_columns = ["best_static, minutes", "default's speed", "best_swept, minutes"]
    autopilot_columns = ["autopilot from x0.1: time, final reward", "from x10"]
    print_table(["task", *baseline_columns, *autopilot_columns, "summed gain over the true one", "covered"], rows)


if __name__ == "__main__":
    run_command(__doc__, main)
