"""What tuning finds: `python -m benchmarks.tuning PART FOLDER`. Finished work in FOLDER is kept and reused.

The parts `quickstart`, `short_answers` and `production` make real runs, so run nothing else on the machine meanwhile.
The parts `warm_start`, `hidden_lag`, `faint`, `shipped` and `shipped_gain` are simulated.
"""

import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

import optuna

import trimtab
from benchmarks.tables import print_table
from controller.policy import Policy
from trimtab.config.job import load_job
from trimtab.config.policy_file import load_policy
from trimtab.config.settings import as_toml
from trimtab.config.shipped import shipped_folder
from trimtab.records.run_folder import read_run
from trimtab.simulation import commands
from trimtab.simulation.baseline_search import best_choice, fixed_hours, shortened
from trimtab.simulation.scenario import Scenario, load_scenario
from trimtab.simulation.simulate import simulate
from trimtab.tuning.tune import Options, tune

EXAMPLES = shipped_folder("examples")
UNSEEN_SEED = 900_000


def tuned(sources: list[Path], out: Path, options: Options) -> str:
    if not out.exists():
        started = time.monotonic()
        result = tune(sources, out, options)
        print(
            result["finding"], result["changes"], f"It took {time.monotonic() - started:.0f} s.", sep="\n", flush=True
        )
    return str(out)


def job_file(folder: Path, example: str, *overrides: str) -> Path:
    path = folder / f"{example}.toml"
    path.write_text(as_toml(load_job(EXAMPLES / example / "job.toml", ["cluster.slots=2", *overrides])))
    return path


def timed(job: Path, out: Path, seed: int, target: float, most_s: float, **options: Any) -> dict[str, Any]:
    """The last step of a run to the target reward. Its time is on the run's own clock, which leaves out start-up."""
    if not out.exists():
        train = {"seed": seed, "target_reward": target, "max_time_s": most_s, "max_groups": 10**6}
        trimtab.run(job, out=out, overrides={f"train.{key}": value for key, value in train.items()}, **options)
    return read_run(out)[1][-1]


def race(job: Path, policies: dict[str, str], seeds: int, target: float, most_s: float) -> None:
    """The policies take turns, so that a slow spell of the machine hits them all."""
    seconds: dict[str, list[float]] = {name: [] for name in policies}
    for seed in range(UNSEEN_SEED, UNSEEN_SEED + seeds):
        for name, policy in policies.items():
            out = job.with_name(f"{job.stem}-{name}-{seed}")
            seconds[name].append(timed(job, out, seed, target, most_s, policy=policy)["time_s"])
    rows = [
        [
            name,
            ", ".join(f"{'over ' * (s >= most_s)}{s:.1f}" for s in each),
            geometric_mean(each) / geometric_mean(seconds["tuned"]),
        ]
        for name, each in seconds.items()
    ]
    print_table(["policy", "seconds", "times the tuned policy's"], rows)


def quickstart(folder: Path) -> None:
    job = job_file(folder, "quickstart")
    policy = tuned([job], folder / "quickstart-tuned.toml", Options(trials=12, trial_s=15))
    trials = optuna.load_study(study_name="trimtab", storage=f"sqlite:///{folder}/quickstart-tuned.db").trials
    whole = [(a, b) for a, b in pairwise(trials) if b.state == optuna.trial.TrialState.COMPLETE]
    gaps = [(b.datetime_complete - a.datetime_complete).total_seconds() - 15 for a, b in whole]
    print(f"Between trials: median {median(gaps):.1f} s, at most {max(gaps):.1f} s.")
    race(job, {"tuned": policy, "default": "default", "autopilot": "autopilot"}, 5, 0.85, 90)


def short_answers(folder: Path) -> None:
    """The tuned policies are warm starts from one run of `default`, on another seed than those of the race."""
    job = job_file(folder, "short-answers", "train.learning_rate=1e-6", "train.target_window_groups=32")
    timed(job, first := folder / f"short-answers-default-{UNSEEN_SEED - 1}", UNSEEN_SEED - 1, 0.4, 330)
    policy = tuned([first], folder / "short-answers-tuned.toml", Options(trials=0))
    auto = tuned([first], folder / "short-answers-tuned-autopilot.toml", Options("autopilot", trials=0))
    race(job, {"tuned": policy, "autopilot": "autopilot", "default": "default", "tuned-autopilot": auto}, 1, 0.4, 540)


def production(folder: Path) -> None:
    job, study = job_file(folder, "quickstart"), str(folder / "production.db")
    ends = [timed(job, folder / f"production-{seed}", seed, 0.85, 90, study=study) for seed in range(10)]
    firsts = [read_run(folder / f"production-{seed}")[1][0] for seed in range(10)]
    rows = [
        [
            number,
            f"{end['time_s']:.1f}",
            f"{first['learning_rate']:.1e}",
            first["batch_groups"],
            end["rollbacks"],
            end["collapsed"],
        ]
        for number, (first, end) in enumerate(zip(firsts, ends, strict=True), 1)
    ]
    print_table(["run", "seconds", "starting rate", "starting batch", "rollbacks", "collapsed"], rows)


def _hours(scenario: Scenario, policy: str, seed: int) -> float:
    return simulate(scenario, load_policy(policy), seed)["hours"]


def hours(scenario: Scenario, policy: str, seeds: int = 5) -> float:
    with ProcessPoolExecutor() as pool:
        return geometric_mean(pool.map(partial(_hours, scenario, policy), range(UNSEEN_SEED, UNSEEN_SEED + seeds)))


def against_best_fixed(scenario: Scenario, policy: str) -> list[float]:
    """The speeds of `default` and of the policy, as shares of that of the best fixed settings."""
    choice, _ = best_choice(shortened(scenario), "async")
    best = geometric_mean(fixed_hours(scenario, choice, UNSEEN_SEED + seed) for seed in range(5))
    return [best / hours(scenario, each) for each in ("default", policy)]


def warm_start(folder: Path) -> None:
    path = EXAMPLES / "tuning/cold-moves-32b.toml"
    if not (run := folder / "cold-moves").exists():
        commands.simulate(path, [], "default", 0, run)
    policy = tuned([run], folder / "cold-moves.toml", Options(trials=0))
    rows = [[gpus, *against_best_fixed(load_scenario(path, [f"gpus={gpus}"]), policy)] for gpus in (128, 64)]
    print_table(["GPUs", "default", "warm start"], rows)


def hidden_lag(folder: Path) -> None:
    path = EXAMPLES / "tuning/hidden-lag-64.toml"
    policy = tuned([path], folder / "hidden-lag.toml", Options(trials=20))
    print_table(["default", "tuned"], [against_best_fixed(load_scenario(path), policy)])


def faint(folder: Path) -> None:
    """No search is needed here, as one key of the policy makes the difference."""
    steady = load_scenario(EXAMPLES / "scenarios/steady-64.toml", ["target_progress=3"])
    faint = {"response_tokens": 3000.0, "noise_scale_groups": 8000.0, "zero_advantage_share": 0.5}
    scenario = steady.model_copy(update={"phase": [steady.phase[0].model_copy(update=faint)]})
    (policy := folder / "rising.toml").write_text(as_toml(Policy().changed({"learning_rate.rise_on_bound": True})))
    print_table(["default", "with rise_on_bound"], [against_best_fixed(scenario, str(policy))])


def untuned(folder: Path, name: str) -> str:
    keys = ("learning_rate.kl_budget", "planner.bias_per_lag", "planner.bias_per_kl")
    path = folder / f"{name}-untuned.toml"
    path.write_text(as_toml(load_policy(name).changed({key: Policy().get(key) for key in keys})))
    return str(path)


def on_unseen_tasks(base: str, policy: str) -> None:
    tasks = {task: load_scenario(EXAMPLES / f"learners/{task}.toml") for task in ("sparse", "mixed")}
    rows = [[name, hours(task, base, 16) / hours(task, policy, 16)] for name, task in tasks.items()]
    print_table(["task", f"speed of {Path(policy).stem} over {Path(base).stem}"], rows)


def shipped(folder: Path) -> None:
    """Tunes each policy on three tasks of the real learner, and times it on the two that the search never saw."""
    sources = [EXAMPLES / f"learners/{task}.toml" for task in ("dense", "noisy", "long")]
    for name in ("default", "autopilot"):
        policy = tuned(sources, folder / f"{name}-tuned.toml", Options(base := untuned(folder, name), trials=24))
        if load_policy(policy) != load_policy(base):
            on_unseen_tasks(base, policy)


def shipped_gain(folder: Path) -> None:
    on_unseen_tasks(untuned(folder, "autopilot"), "autopilot")


if __name__ == "__main__":
    parts = (quickstart, short_answers, production, warm_start, hidden_lag, faint, shipped, shipped_gain)
    (place := Path(sys.argv[2]).resolve()).mkdir(parents=True, exist_ok=True)
    {part.__name__: part for part in parts}[sys.argv[1]](place)
