"""The time to a held-out reward beside TRL, on the real clock: `python -m benchmarks.trl_race TASK FOLDER SETTING`.

SETTING is one of `trl_run.py`. TRL's rate is swept on a seed of its own, and Trimtab's policies start from the job's.
Every run keeps its model as it goes. Those are scored afterwards, all by the same sampler and random numbers. Finished
runs in FOLDER are reused. Run nothing else on the machine meanwhile.
"""

import json
import math
import shutil
import time
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from statistics import geometric_mean
from typing import Annotated, NamedTuple

from typer import Option

from benchmarks.against_trl import SEEDS, Contender, measure, trimtab, trl
from benchmarks.command_line import run_command
from benchmarks.runs import EXAMPLES
from benchmarks.tables import print_table
from controller.policy import Policy
from trimtab.config.job import Eval, Job, load_job
from trimtab.config.settings import as_toml
from trimtab.live.checkpoints.kept_models import KeptModels

SWEEP_SEED = 100
RATE_STEP = 3.0


class Task(NamedTuple):
    example: str
    target: float
    """The held-out reward to reach. A run goes on until its training reward is `stop_at`."""
    stop_at: float
    keep_every_steps: int
    longest_s: float


TASKS = {
    "short-answers": Task("short-answers", 0.4, 0.5, 1, 300),
    "distilgpt2": Task("proving/distilgpt2", 0.8, 0.9, 4, 120),
}


class Finish(NamedTuple):
    """When the held-out reward reached the target. Both times are infinite if it never did."""

    command_s: float
    training_s: float
    """It leaves out the start-up."""
    peak_gb: float


class Race:
    def __init__(self, task: Task, folder: Path) -> None:
        self._task = task
        self._folder = folder
        self.job = _with_held_out(load_job(EXAMPLES / task.example / "job.toml", ["cluster.slots=2"]), folder)
        self._job_file = folder / "job.toml"
        self._job_file.write_text(as_toml(self.job.model_copy(update={"eval": Eval()})))

    def run(self, name: str, contender: Contender, seed: int, rate: float, longest_s: float = math.inf) -> Finish:
        task = self._task
        out = self._folder / f"{name}-{rate:.0e}-{seed}"
        stored = out.with_suffix(".json")
        if not stored.exists():
            shutil.rmtree(out, ignore_errors=True)
            ends = {"target_reward": task.stop_at, "max_time_s": min(longest_s, task.longest_s), "max_groups": 10**6}
            keys = ends | {"seed": seed, "learning_rate": rate, "keep_model_every_steps": task.keep_every_steps}
            keys |= {"target_window_groups": 32, "keep_checkpoints": 0}
            started = time.time()
            result = measure(contender, self._job_file, out, [f"train.{key}={value}" for key, value in keys.items()])
            models = KeptModels(out)
            times = {
                step: (models.path(step).stat().st_mtime - started, result.steps[step - 1].time_s)
                for step in models.steps()
            }
            stored.write_text(json.dumps(Finish(*self._crossing(models, times), result.peak_gb)))
            shutil.rmtree(out / "models", ignore_errors=True)
        return Finish(*json.loads(stored.read_text()))

    def swept_rate(self, contender: Contender) -> float:
        """Go up or down from the job's rate for as long as that is sooner. A run that is well behind is cut short."""
        best = self.job.train.learning_rate
        best_s = self.run("trl", contender, SWEEP_SEED, best).training_s
        for factor in (RATE_STEP, 1 / RATE_STEP):
            while (seconds := self.run("trl", contender, SWEEP_SEED, best * factor, 1.3 * best_s).training_s) < best_s:
                best, best_s = best * factor, seconds
            if best != self.job.train.learning_rate:
                break
        if best_s == math.inf:
            raise SystemExit("TRL reached the target at none of the rates around the job's; try another SETTING")
        return best

    def _crossing(self, models: KeptModels, times: dict[int, tuple[float, float]]) -> tuple[float, ...]:
        """Bisect for two neighbouring models on either side of the target, and interpolate between them."""
        target = self._task.target
        steps = sorted(times)
        with _scorer(self.job) as reward_of:
            reward_at = cache(lambda step: reward_of(models.path(step)))
            first = bisect_left(steps, target, key=reward_at)
            if first == len(steps):
                return math.inf, math.inf
            if not first:
                return times[steps[0]]
            before, after = steps[first - 1 : first + 1]
            share = (target - reward_at(before)) / (reward_at(after) - reward_at(before))
        return tuple(early + share * (late - early) for early, late in zip(times[before], times[after], strict=True))


def _with_held_out(job: Job, folder: Path) -> Job:
    """A job without a held-out set gives its last 64 rows for one."""
    if job.eval.path:
        return job
    lines = Path(job.data.path).read_text().splitlines(keepends=True)
    train, held_out = folder / "train.jsonl", folder / "held-out.jsonl"
    train.write_text("".join(lines[:-64]))
    held_out.write_text("".join(lines[-64:]))
    return job.updated(data={"path": str(train)}, eval={"path": str(held_out), "samples": 4})


@contextmanager
def _scorer(job: Job) -> Iterator[Callable[[Path], float]]:
    from transformers import AutoModelForCausalLM

    from trimtab.cluster.worker_configs import engine_config
    from trimtab.data.model_files import local_weights
    from trimtab.live.scoring import Scoring
    from trimtab.preflight.checks import preflight
    from trimtab.preflight.machines import this_machine
    from trimtab.proving.held_out import CommonDraws, held_out_rewards, mean_and_error
    from trimtab.proving.user_code import UserCode

    checked = preflight(job.updated(rollout={"engine": "torch"}), Policy(), lambda _: this_machine("cpu"))
    config = engine_config(checked, local_weights(job.model.name), 0)
    with UserCode(checked) as code:
        scoring = Scoring(code.pool, checked.train, job, print)

        def reward_of(folder: Path) -> float:
            engine = CommonDraws(config, AutoModelForCausalLM.from_pretrained(folder, dtype=config.dtype))
            reward, _ = mean_and_error(held_out_rewards(checked, engine, code, scoring))
            print(f"{folder.name}: {reward:.3f}", flush=True)
            return reward

        yield reward_of


def main(
    task: str,
    folder: Path,
    setting: str,
    policy: Annotated[list[str] | None, Option(help="By default autopilot and default.")] = None,
) -> None:
    folder = folder.resolve() / task
    folder.mkdir(parents=True, exist_ok=True)
    race = Race(TASKS[task], folder)
    theirs = partial(trl, setting)
    arms: dict[str, tuple[Contender, float]] = {"trl": (theirs, race.swept_rate(theirs))}
    for name in policy or ("autopilot", "default"):
        arms[name] = partial(trimtab, "torch", policy=name), race.job.train.learning_rate
    finishes: dict[str, list[Finish]] = {name: [] for name in arms}
    for seed in SEEDS:
        for name, (contender, rate) in arms.items():
            finishes[name].append(race.run(name, contender, seed, rate))
    rows = []
    for name, runs in finishes.items():
        row = [name, f"{arms[name][1]:.1e}"]
        for clock in ("command_s", "training_s"):
            ours, baseline = ([getattr(run, clock) for run in each] for each in (runs, finishes["trl"]))
            row += [", ".join(f"{each:.0f}" for each in ours), f"{geometric_mean(baseline) / geometric_mean(ours):.2f}"]
        rows.append([*row, f"{max(run.peak_gb for run in runs):.1f}"])
    print_table(["", "rate", "seconds", "times sooner", "without start-up", "times sooner", "peak GB"], rows)


if __name__ == "__main__":
    run_command(__doc__, main)
