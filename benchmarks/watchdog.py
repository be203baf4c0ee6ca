"""Scores the watchdog through the public `Controller`: `python -m benchmarks.watchdog runs FOLDER` or `learners`.

FOLDER has a CSV file of each real run's curves, and an `index.csv` that labels each healthy, collapsed or stalled.
Every third run by a hash of its name was kept aside while the watchdog was developed.
"""

import csv
import hashlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any, NamedTuple, get_args

import numpy as np
from typer import Argument

from benchmarks.command_line import run_command
from benchmarks.tables import print_table
from trimtab.control import Controller
from trimtab.records.trainer_reading import reading_of
from trimtab.simulation.learning.student import Student
from trimtab.simulation.learning.tasks import TaskName, task_named

SIGNALS = {"reward": "rewards", "entropy": "entropy", "grad_norm": "grad_norm", "heldout": "held_out_reward"}
PARTS = ("development", "kept aside")
RATES = (0.001, 0.004, 0.016, 0.064, 0.25)
"""The learners' own rate is the second."""
GROUPS = 32
GROUP_SIZE = 8
LAG = 2
EVALUATE_EVERY_STEPS = 10
HELD_OUT_PROMPTS = 200
REAL_CHANGE = 0.05

Step = tuple[int, dict[str, Any]]


class Run(NamedTuple):
    name: str
    label: str
    part: str
    collapse_step: int | None
    groups: int
    steps: list[Step]

    @property
    def has_rewards(self) -> bool:
        return any("rewards" in signals for _, signals in self.steps)


def first_verdicts(steps: Iterable[Step], groups: int) -> dict[str, int]:
    """The first step of each verdict. `alarm` stands for either kind."""
    controller = Controller("static", knobs={}, fixed={"batch_groups": groups, "max_staleness": LAG}, quiet=True)
    found: dict[str, int] = {}
    for step, signals in steps:
        decision = controller.step(step_s=1.0, **signals)
        for verdict in filter(None, (decision.alarm and "alarm", decision.alarm, decision.plateau)):
            found.setdefault(verdict, step)
    return found


def real_runs(folder: Path) -> list[Run]:
    found = []
    for entry in _rows(folder / "index.csv"):
        rows = _rows(folder / entry["file"])
        steps = [(int(row["step"]), {SIGNALS[key]: float(row[key]) for key in SIGNALS if row.get(key)}) for row in rows]
        at_step = int(entry["at_step"]) if entry["at_step"] else None
        run = Run(Path(entry["file"]).stem, entry["label"], "", at_step, int(entry["batch"].split("x")[0]), steps)
        digest = hashlib.sha256(entry["file"].encode()).hexdigest()
        found.append(((run.label, run.has_rewards, entry["repository"], digest), run))
    return [run._replace(part=PARTS[place % 3 == 2]) for place, (_, run) in enumerate(sorted(found))]


def runs(folder: Path, part: Annotated[str | None, Argument()] = None) -> None:
    """Replay real runs: all of them, or one part."""
    chosen = [run for run in real_runs(folder) if part in (None, run.part)]
    scored = [(run, first_verdicts(run.steps, run.groups)) for run in chosen]
    kinds = ("alarm", "collapse", "stalled", "solved")
    rows = [
        [run.part, run.name, run.label, run.collapse_step or "", *(found.get(kind, "") for kind in kinds)]
        for run, found in scored
        if found or run.label != "healthy"
    ]
    print_table(["part", "run", "label", "labelled at step", *kinds], sorted(rows, key=lambda row: (row[0], row[2])))
    totals = []
    for key in sorted({(run.part, run.label, run.has_rewards) for run in chosen}):
        alike = [found for run, found in scored if (run.part, run.label, run.has_rewards) == key]
        totals.append([*key, len(alike), *(sum(kind in found for found in alike) for kind in kinds)])
    print_table(["part", "label", "per-step rewards", "runs", *kinds], totals)


def learners(seeds: int = 6, first_seed: int = 0, steps: int = 250) -> None:
    """Train each numpy learner at several rates. Its true reward is known, and says which alarms were right."""
    rows = []
    for rate in RATES:
        outcomes = []
        for task in get_args(TaskName):
            for seed in range(first_seed, first_seed + seeds):
                truth: list[float] = []
                found = first_verdicts(_training(task, rate, seed, steps, truth), GROUPS)
                outcomes.append((_fate(np.array(truth)), found))
        for fate in ("held", "dipped", "fell", "never rose"):
            if alike := [found for each, found in outcomes if each == fate]:
                counts = (sum(kind in found for found in alike) for kind in ("alarm", "collapse", "stalled", "solved"))
                rows.append([f"{rate:g}", fate, len(alike), *counts])
    print_table(["rate", "true reward", "runs", "alarm", "collapse", "stalled", "solved"], rows)


def _training(task: TaskName, rate: float, seed: int, steps: int, truth: list[float]) -> Iterator[Step]:
    student = Student(task_named(task), seed, LAG)
    rng = np.random.default_rng(seed)
    truth.append(student.held_out_reward)
    for step in range(1, steps + 1):
        lags = np.full((GROUPS, GROUP_SIZE, student.task.difficulty.tokens), min(LAG, step - 1))
        result, entropy, rewards = student.step(lags, rate)
        reading = reading_of(result, entropy, 0.0, 0.0)
        truth.append(student.held_out_reward)
        signals = {
            "rewards": rewards.mean(axis=1),
            "entropy": entropy,
            "grad_norm": result.grad_norm,
            "staleness": LAG,
            "reward_gain": reading.reward_gain,
            "reward_gain_error": reading.reward_gain_error,
        }
        if step % EVALUATE_EVERY_STEPS == 0:
            signals["held_out_reward"] = rng.binomial(HELD_OUT_PROMPTS, np.clip(truth[-1], 0, 1)) / HELD_OUT_PROMPTS
        yield step, signals


def _fate(truth: np.ndarray) -> str:
    """Whether the true reward ever lost half of its gain, or a quarter, and by a margin that matters."""
    best = np.maximum.accumulate(truth)
    for fate, share in (("fell", 0.5), ("dipped", 0.25)):
        if (best - truth > np.maximum(share * (best - truth[0]), np.minimum(REAL_CHANGE, best / 2))).any():
            return fate
    return "held" if best[-1] - truth[0] > 2 * REAL_CHANGE else "never rose"


def _rows(file: Path) -> list[dict[str, str]]:
    with file.open(newline="") as lines:
        return list(csv.DictReader(lines))


if __name__ == "__main__":
    run_command(__doc__, runs, learners)
