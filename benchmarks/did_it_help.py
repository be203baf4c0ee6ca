"""Checks the report's intervals against the truth: `python -m benchmarks.did_it_help`, about two minutes on one core.

The truth is the same scenario and seed under the `static` policy. Formula scenarios are cut to about 100 steps.
"""

import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.command_line import run_command
from benchmarks.runs import static_policy
from benchmarks.tables import print_table
from controller.judge import Measurement
from controller.policy import Policy
from trimtab.config.shipped import shipped_folder
from trimtab.records.decision_record import DecisionRecord
from trimtab.records.run_folder import RunFolder
from trimtab.report.effects import WINDOW_STEPS, Timeline, effects_of
from trimtab.report.overall import overall_of
from trimtab.report.run import Run, load_run
from trimtab.simulation.scenario import Scenario, load_scenario
from trimtab.simulation.simulate import simulate

EXAMPLES = shipped_folder("examples")
FORMULAS = ("steady-8", "growing-8", "growing-64", "shrinking-64", "zero-advantage-64", "slow-sync-64")
LEARNER_HOURS = {"dense": 0.2, "noisy": 0.3, "sparse": 0.4, "mixed": 0.6}
"""Each numpy learner, and the time in which it takes about 60 steps."""
CHANGE_AT = 30
STRETCHES = 6
PACE_ONLY = {"batch_groups": {"mode": "pinned"}, "max_staleness": {"mode": "pinned"}}
FROM_A_POOR_SPLIT = {
    "Whole run from a poor split, batch and limit pinned": PACE_ONLY,
    "The same, with `min_samples = 10`": PACE_ONLY | {"estimation": {"min_samples": 10}},
}


class Case(NamedTuple):
    kind: str
    found: Measurement | None
    truth: float


def recorded(scenario: Scenario, policy: Policy, seed: int) -> Run:
    with tempfile.TemporaryDirectory() as path:
        folder = RunFolder(Path(path), scenario, policy)
        folder.close(simulate(scenario, policy, seed, [folder]))
        return load_run(folder.path, "run")


def true_pace(run: Run, static: Run) -> float:
    """The gain over `static` in the time for the same groups. Where the work drifts, each stretch is matched apart."""
    if not run.has("progress"):
        return float(run.groups.sum() / run.elapsed_s / (static.groups.sum() / static.elapsed_s)) - 1
    edges = np.linspace(0, min(run.column("progress")[-1], static.column("progress")[-1]), STRETCHES + 1)

    def by_stretch(of: Run, totals: np.ndarray) -> np.ndarray:
        return np.diff(np.interp(edges, [0, *of.column("progress")], [0, *totals]))

    static_s_a_group = by_stretch(static, static.time_s) / by_stretch(static, static.groups.cumsum())
    return float(by_stretch(run, run.groups.cumsum()) @ static_s_a_group / by_stretch(run, run.time_s).sum()) - 1


def whole_run(kind: str, run: Run, static: Run) -> Case:
    return Case(kind, overall_of(run, effects_of(run)).pace, true_pace(run, static))


def whole_runs(path: Path, keys: list[str], seed: int) -> Iterator[Case]:
    scenario = load_scenario(path, keys)
    static = recorded(scenario, static_policy(), seed)
    yield whole_run("Whole run under `static`", static, static)
    yield whole_run("Whole run under `default`", recorded(scenario, Policy(), seed), static)
    yield from pretended_changes(static)
    poor = load_scenario(path, [*keys, f"start.trainers={scenario.limits().slots * 7 // 8}"])
    static = recorded(poor, static_policy(), seed)
    for kind, sections in FROM_A_POOR_SPLIT.items():
        yield whole_run(kind, recorded(poor, Policy.model_validate(sections), seed), static)


def pretended_changes(static: Run) -> Iterator[Case]:
    timeline = Timeline(static)
    for step in range(10, static.last_step - 10, 10):
        burst = [DecisionRecord(step=step, reason="pretended", before={}, after={})]
        yield Case("Pace at a change that did nothing", timeline.pace_around(burst, [step]), 0.0)
        if static.has("reward_gain"):
            yield Case("Gain at a change that did nothing", timeline.gain_around(burst, [step]), 0.0)


def held_out_gain_a_second(run: Run) -> float:
    end = min(CHANGE_AT + WINDOW_STEPS, len(run.steps) - 1)
    rewards = run.column("held_out_reward")
    return float((rewards[end] - rewards[CHANGE_AT]) / (run.time_s[end] - run.time_s[CHANGE_AT]))


def learning_changes(path: Path, hours: float, seed: int) -> Iterator[Case]:
    keys = ["learner.learning_rate=0.001", "learner.target_reward=0.99", f"learner.max_hours={hours}"]
    scenario = load_scenario(path, keys)
    static = recorded(scenario, static_policy(), seed)
    for knobs in ({"batch_groups": 64}, {"batch_groups": 2}, {"max_staleness": 1}):
        run = recorded(scenario, static_policy(script=[{"step": CHANGE_AT, **knobs}]), seed)
        effect = next(each for each in effects_of(run) if each.changes[0].step == CHANGE_AT)
        truth = held_out_gain_a_second(run) / held_out_gain_a_second(static) - 1
        yield Case("Gain at a change of the batch or limit", effect.gain, truth)


def row(kind: str, cases: list[Case]) -> list[object]:
    given = [(case.found, case.truth) for case in cases if case.found]
    covering = sum(found.low <= truth <= found.high for found, truth in given)
    clear = [(found, truth) for found, truth in given if found.verdict != "unclear"]
    wrong = sum(found.gain * truth <= 0 for found, truth in clear)
    return [kind, len(cases), len(given), covering, len(clear), wrong]


def main(first_seed: int = 110, seeds: int = 3) -> None:
    cases: list[Case] = []
    for seed in range(first_seed, first_seed + seeds):
        for name in FORMULAS:
            cases += whole_runs(EXAMPLES / "scenarios" / f"{name}.toml", ["target_progress=30"], seed)
        for name, hours in LEARNER_HOURS.items():
            path = EXAMPLES / "learners" / f"{name}.toml"
            cases += whole_runs(path, [f"learner.max_hours={2 * hours}"], seed)
            cases += learning_changes(path, hours, seed)
    by_kind = defaultdict(list)
    for case in cases:
        by_kind[case.kind].append(case)
    header = ["Comparison", "Cases", "With an interval", "It covers the truth", "It excludes zero", "Wrongly"]
    print_table(header, [row(kind, each) for kind, each in by_kind.items()])


if __name__ == "__main__":
    run_command(__doc__, main)
