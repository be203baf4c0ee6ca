"""What tuning finds: `python -m benchmarks.tuning PART FOLDER`. Finished work in FOLDER is kept and reused.

The parts `quickstart`, `short_answers` and `production` make real runs, so run nothing else on the machine meanwhile.
The parts `warm_start`, `other_job`, `hidden_lag`, `faint`, `shipped` and `shipped_gain` are simulated.
"""

import tempfile
import time
from itertools import pairwise
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any, NamedTuple

import optuna

from benchmarks.command_line import run_command
from benchmarks.runs import EXAMPLES, Run, mean_cost, run_once
from benchmarks.tables import print_table
from controller.policy import Policy
from trimtab.config.job import Job, load_job
from trimtab.config.policy_file import load_policy
from trimtab.config.settings import as_toml
from trimtab.records.run_folder import RunFolder
from trimtab.simulation import commands
from trimtab.simulation.baseline_search import best_choice, fixed_hours, shortened
from trimtab.simulation.scenario import Scenario, load_scenario
from trimtab.simulation.simulate import simulate
from trimtab.tuning.production import run_as_trial
from trimtab.tuning.tune import Options, tune

FIRST_UNSEEN_SEED = 900_000
UNSEEN_SEEDS = range(FIRST_UNSEEN_SEED, FIRST_UNSEEN_SEED + 5)
TRIAL_S = 15
OTHER_JOBS = ("jump-64", "noise-growing-64", "slow-sync-64", "oscillating-64", "costly-lag-64", "lost-node-64")


class Goal(NamedTuple):
    reward: float
    longest_s: float


QUICKSTART_GOAL = Goal(0.85, 90)


def tuned(sources: list[Path], out: Path, options: Options) -> str:
    if not out.exists():
        started = time.monotonic()
        result = tune(sources, out, options)
        print(
            result["finding"], result["changes"], f"It took {time.monotonic() - started:.0f} s.", sep="\n", flush=True
        )
    return str(out)


def made(folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    return folder.resolve()


def job_file(folder: Path, example: str, *overrides: str) -> Path:
    path = folder / f"{example}.toml"
    path.write_text(as_toml(load_job(EXAMPLES / example / "job.toml", ["cluster.slots=2", *overrides])))
    return path


def run_to_goal(job: Path, name: str, seed: int, goal: Goal, **options: Any) -> Run:
    train = {"seed": seed, "target_reward": goal.reward, "max_time_s": goal.longest_s, "max_groups": 10**6}
    overrides = {f"train.{key}": value for key, value in train.items()}
    return run_once(job, job.with_name(f"{name}-{seed}"), overrides, **options)


def race(job: Path, policies: dict[str, str], seeds: range, goal: Goal) -> None:
    """The policies take turns, so that a slow spell of the machine hits them all."""
    seconds: dict[str, list[float]] = {name: [] for name in policies}
    for seed in seeds:
        for name, policy in policies.items():
            seconds[name].append(run_to_goal(job, f"{job.stem}-{name}", seed, goal, policy=policy).seconds)
    rows = []
    for name, times in seconds.items():
        shown = [f"over {each:.1f}" if each >= goal.longest_s else f"{each:.1f}" for each in times]
        rows.append([name, ", ".join(shown), geometric_mean(seconds["default"]) / geometric_mean(times)])
    print_table(["policy", "seconds", "times sooner than default"], rows)


def quickstart(folder: Path) -> None:
    """Tune on short real runs, and race the result against `default` and `autopilot`."""
    folder = made(folder)
    job = job_file(folder, "quickstart")
    policy = tuned([job], folder / "quickstart-tuned.toml", Options(trials=12, trial_s=TRIAL_S))
    trials = optuna.load_study(study_name="trimtab", storage=f"sqlite:///{folder}/quickstart-tuned.db").trials
    gaps_s = [
        (trial.datetime_complete - previous.datetime_complete).total_seconds() - TRIAL_S
        for previous, trial in pairwise(trials)
        if trial.state == optuna.trial.TrialState.COMPLETE
    ]
    print(f"Between trials: median {median(gaps_s):.1f} s, at most {max(gaps_s):.1f} s.")
    race(job, {"tuned": policy, "default": "default", "autopilot": "autopilot"}, UNSEEN_SEEDS, QUICKSTART_GOAL)


def short_answers(folder: Path) -> None:
    """Race warm starts from one run of `default` on SmolLM2-135M, in about half an hour."""
    folder = made(folder)
    job = job_file(folder, "short-answers", "train.learning_rate=1e-6", "train.target_window_groups=32")
    seed = FIRST_UNSEEN_SEED - 1
    run_to_goal(job, "short-answers-default", seed, Goal(0.4, 330))
    first = folder / f"short-answers-default-{seed}"
    policies = {
        "tuned": tuned([first], folder / "short-answers-tuned.toml", Options(trials=0)),
        "autopilot": "autopilot",
        "default": "default",
        "tuned-autopilot": tuned(
            [first], folder / "short-answers-tuned-autopilot.toml", Options("autopilot", trials=0)
        ),
    }
    race(job, policies, UNSEEN_SEEDS[:1], Goal(0.4, 540))


def production(folder: Path) -> None:
    """Run the quickstart ten times as trials of one study."""
    folder = made(folder)
    job = job_file(folder, "quickstart")
    rows = []
    for seed in range(10):
        run = run_to_goal(job, "production", seed, QUICKSTART_GOAL, study=str(folder / "production.db"))
        first, last = run.steps[0], run.steps[-1]
        start = [f"{first.learning_rate:.1e}", first.batch_groups]
        rows.append([seed + 1, f"{run.seconds:.1f}", *start, last.rollbacks, last.collapsed])
    print_table(["run", "seconds", "starting rate", "starting batch", "rollbacks", "collapsed"], rows)


def hours(scenario: Scenario, policy: str, seeds: range = UNSEEN_SEEDS) -> float:
    return mean_cost(scenario, policy, seeds).hours


def against_best_fixed(scenario: Scenario, policy: str) -> list[float]:
    """The speeds of `default` and of the policy, as shares of that of the best fixed settings."""
    choice, _ = best_choice(shortened(scenario), "async")
    best = geometric_mean(fixed_hours(scenario, choice, seed) for seed in UNSEEN_SEEDS)
    return [best / hours(scenario, each) for each in ("default", policy)]


def warm_start(folder: Path) -> None:
    """Start from what one run learned, where role moves are slow."""
    folder = made(folder)
    path = EXAMPLES / "tuning/cold-moves-32b.toml"
    run = folder / "cold-moves"
    if not run.exists():
        commands.simulate(path, [], "default", 0, run)
    policy = tuned([run], folder / "cold-moves.toml", Options(trials=0))
    rows = [[gpus, *against_best_fixed(load_scenario(path, [f"gpus={gpus}"]), policy)] for gpus in (128, 64)]
    print_table(["GPUs", "default", "warm start"], rows)


def other_job(folder: Path) -> None:
    """Time a job's first run in a study that has seen `steady-64`, which has the same cluster and another workload."""
    folder = made(folder)
    rows = []
    for name in OTHER_JOBS:
        with tempfile.TemporaryDirectory(dir=folder) as root:
            for each in ("steady-64", name):
                scenario = load_scenario(EXAMPLES / f"scenarios/{each}.toml", ["target_progress=25"])
                job = Job.model_validate({"model": {"name": "the profile's"}, "data": {"path": each}})
                run = simulated_trial(Path(root), job, scenario, Policy(), seed=0)
            policy = str(Path(run["run_folder"], "policy.toml"))
            rows.append([name, run["steps"], hours(scenario, "default") / hours(scenario, policy)])
    print_table(["first run of", "steps", "times sooner"], rows)


def simulated_trial(root: Path, job: Job, scenario: Scenario, base: Policy, seed: int) -> dict[str, Any]:
    """Simulate the scenario as `trimtab run --study` would run the job. The study and the runs are in `root`."""

    def train(policy: Policy) -> dict[str, Any]:
        folder = RunFolder(Path(tempfile.mkdtemp(dir=root), "run"), scenario, policy)
        return folder.close(simulate(scenario, policy, seed, [folder])) | {"policy_edited": False, "faults": 0}

    return run_as_trial(f"{root}/study.db", "trimtab", job, base, train, lambda _: None)


def hidden_lag(folder: Path) -> None:
    """Search for a cost of lag that no signal shows."""
    path = EXAMPLES / "tuning/hidden-lag-64.toml"
    policy = tuned([path], made(folder) / "hidden-lag.toml", Options(trials=20))
    print_table(["default", "tuned"], [against_best_fixed(load_scenario(path), policy)])


def faint(folder: Path) -> None:
    """Time `default` on a faint gradient, with and without `rise_on_bound`."""
    steady = load_scenario(EXAMPLES / "scenarios/steady-64.toml", ["target_progress=3"])
    faint = {"response_tokens": 3000.0, "noise_scale_groups": 8000.0, "zero_advantage_share": 0.5}
    scenario = steady.model_copy(update={"phase": [steady.phase[0].model_copy(update=faint)]})
    policy = made(folder) / "rising.toml"
    policy.write_text(as_toml(Policy().changed({"learning_rate.rise_on_bound": True})))
    print_table(["default", "with rise_on_bound"], [against_best_fixed(scenario, str(policy))])


def untuned(folder: Path, name: str) -> str:
    keys = ("learning_rate.kl_budget", "planner.bias_per_lag", "planner.bias_per_kl")
    path = folder / f"{name}-untuned.toml"
    path.write_text(as_toml(load_policy(name).changed({key: Policy().get(key) for key in keys})))
    return str(path)


def on_unseen_tasks(base: str, policy: str) -> None:
    tasks = {task: load_scenario(EXAMPLES / f"learners/{task}.toml") for task in ("sparse", "mixed")}
    seeds = range(FIRST_UNSEEN_SEED, FIRST_UNSEEN_SEED + 16)
    rows = [[name, hours(task, base, seeds) / hours(task, policy, seeds)] for name, task in tasks.items()]
    print_table(["task", f"speed of {Path(policy).stem} over {Path(base).stem}"], rows)


def shipped(folder: Path) -> None:
    """Tune each policy on three tasks of the real learner, and time it on the two that the search never saw."""
    folder = made(folder)
    sources = [EXAMPLES / f"learners/{task}.toml" for task in ("dense", "noisy", "long")]
    for name in ("default", "autopilot"):
        base = untuned(folder, name)
        policy = tuned(sources, folder / f"{name}-tuned.toml", Options(base, trials=24))
        if load_policy(policy) != load_policy(base):
            on_unseen_tasks(base, policy)


def shipped_gain(folder: Path) -> None:
    """Time `autopilot`'s tuned values against the schema's defaults."""
    on_unseen_tasks(untuned(made(folder), "autopilot"), "autopilot")


if __name__ == "__main__":
    run_command(
        __doc__, quickstart, short_answers, production, warm_start, other_job, hidden_lag, faint, shipped, shipped_gain
    )
