"""A task of the proving ground, and its stored runs: one line of JSON each, added as soon as the run ends."""

import ast
import hashlib
import json
import math
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock

from benchmarks.runs import EXAMPLES
from controller.knobs import Knobs
from trimtab.config.policy_file import load_policy
from trimtab.config.settings import read_settings
from trimtab.proving.checks import files_of
from trimtab.proving.curve import Point, hours_to
from trimtab.simulation.scenario import ProvingScenario, load_scenario

TASKS = EXAMPLES / "proving"
RESULTS = Path(__file__).with_name("proving_results")
CONTROLLER = ("controller/**/*.py", "policies/*.toml", "trainer/gain.py")
TARGET_SHARE = 0.9
MOST_HORIZONS = 4
"""A run that would never reach the target counts as this many times the task's `max_hours`."""
STORED = ("steps", "role_moves", "rollbacks", "groups", "perplexity", "held_out")

Record = dict[str, Any]


class OutOfTime(Exception):
    """No further run may start. The same command goes on from the stored runs."""


class Setting(NamedTuple):
    knobs: Knobs
    rate: float

    @classmethod
    def read(cls, stored: Record) -> "Setting":
        return cls(Knobs(**stored["knobs"]), stored["rate"])

    def stored(self) -> Record:
        return {"knobs": self.knobs._asdict(), "rate": self.rate}

    def __str__(self) -> str:
        knobs = self.knobs
        split = f"{knobs.trainers} trainers{', lending' if knobs.lending else ''}, concurrency {knobs.concurrency}"
        return f"batch {knobs.batch_groups}, limit {knobs.max_staleness}, rate {self.rate:.2g}, {split}"


@dataclass
class Task:
    folder: Path
    results: Path = RESULTS
    last_start: float = math.inf
    """No run starts after this time, by `time.monotonic`."""

    @classmethod
    def named(cls, name: str, results: Path = RESULTS, seconds: float = math.inf) -> "Task":
        """`name` is a folder of `examples/proving`, or the path of one like them."""
        return cls(
            (TASKS / name if (TASKS / name).is_dir() else Path(name)).resolve(), results, time.monotonic() + seconds
        )

    @cached_property
    def scenario(self) -> ProvingScenario:
        """Every run lasts the whole of `max_hours`, so that their final rewards can be compared."""
        scenario = load_scenario(self.folder / "scenario.toml")
        assert isinstance(scenario, ProvingScenario), f"{self.folder / 'scenario.toml'} names no job"
        return with_learner(scenario, target_reward=None)

    @property
    def text(self) -> Path | None:
        """The sweep's runs leave the perplexity out."""
        return Path(self.scenario.learner.text) if self.scenario.learner.text else None

    @property
    def rate(self) -> float:
        return self.scenario.learning_rate

    @property
    def is_pretrained(self) -> bool:
        return not Path(self.scenario.job().model.name).is_dir()

    @cached_property
    def fingerprint(self) -> str:
        """It covers the settings, the profile, and the model's, the data's and the code's files, but no path."""
        scenario = self.scenario
        settings = [read_settings(Path(scenario.learner.job)), read_settings(self.folder / "scenario.toml")]
        settings.append(scenario.profile.model_dump(exclude={"sources"}))
        files = [path.read_bytes() for path in files_of(scenario.job())]
        return _digest([json.dumps(settings, sort_keys=True).encode(), *files])

    def records(self, **key: Any) -> list[Record]:
        """The records of the task as it is today that have these values, oldest first."""
        lines = self._file.read_text().split("\n")[:-1] if self._file.exists() else []
        wanted = key | {"task": self.fingerprint}
        return [record for record in map(json.loads, lines) if wanted.items() <= record.items()]

    def add(self, record: Record) -> None:
        self.results.mkdir(exist_ok=True)
        line = json.dumps({"task": self.fingerprint, **record}, separators=(",", ":"))
        with _lock(str(self._file)), self._file.open("a") as file:
            file.write(line + "\n")

    def fixed_run(
        self,
        setting: Setting,
        seed: int,
        text: Path | None = None,
        give_up: Callable[[Sequence[Point]], bool] | None = None,
    ) -> Record:
        def run() -> Record:
            from trimtab.proving.run import prove_fixed

            return prove_fixed(self._at(setting.rate, text), setting.knobs, seed, give_up)

        return self._once({"seed": seed, **setting.stored()}, text, run)

    def policy_run(self, policy: str, rate: float, seed: int, text: Path | None = None) -> Record:
        """It is run again if the controller's code has changed."""

        def run() -> Record:
            from trimtab.proving.run import prove

            return prove(self._at(rate, text), load_policy(policy), seed)

        return self._once({"seed": seed, "policy": policy, "rate": rate, "controller": controller_digest()}, text, run)

    def changed_run(self, policy: str, changes: list[str], seed: int) -> Record:
        """Run a policy from the job's own rate, with `changes` to the job's keys."""

        def run() -> Record:
            from trimtab.proving.run import prove

            keys = json.dumps([*self.scenario.learner.set, *changes])
            scenario = load_scenario(self.folder / "scenario.toml", [f"learner.set={keys}"])
            assert isinstance(scenario, ProvingScenario)
            return prove(with_learner(scenario, target_reward=None, text=None), load_policy(policy), seed)

        return self._once({"seed": seed, "changed": [policy, *changes], "controller": controller_digest()}, None, run)

    def hours_to(self, target: float, record: Record) -> float:
        """A run that misses the target is carried on at the pace of its second half, if that is the slower."""
        curve = curve_of(record)
        if (hours := hours_to(target, curve)) is not None:
            return max(hours, 1e-9)
        horizon = self.scenario.learner.max_hours
        last = curve[-1]
        earlier = curve[0], curve[(len(curve) - 1) // 2]
        pace = min((last.reward - each.reward) / (last.hours - each.hours) for each in earlier)
        hours = last.hours + (target - last.reward) / pace if pace > 0 else math.inf
        return min(max(hours, horizon), MOST_HORIZONS * horizon)

    @property
    def _file(self) -> Path:
        return self.results / f"{self.folder.name}.jsonl"

    def _at(self, rate: float, text: Path | None) -> ProvingScenario:
        return with_learner(self.scenario, learning_rate=rate, text=str(text.resolve()) if text else None)

    def _once(self, key: Record, text: Path | None, run: Callable[[], Record]) -> Record:
        """A process that wants a run which another is making waits for it."""
        with _lock(f"{self._file} {key}"):
            if stored := [record for record in self.records(**key) if not text or "perplexity" in record]:
                return stored[-1]
            if time.monotonic() > self.last_start:
                raise OutOfTime
            began = time.process_time()
            summary = run()
            figures = {name: summary[name] for name in STORED if name in summary}
            record = key | _rounded(figures | {"cpu_s": time.process_time() - began})
            self.add(record)
            return record


def task_names() -> list[str]:
    return sorted(path.parent.name for path in TASKS.glob("*/scenario.toml"))


def curve_of(record: Record) -> list[Point]:
    return [Point(**point) for point in record["held_out"]]


def target_of(start: float, best: float) -> float:
    return start + TARGET_SHARE * (best - start)


def reachable_target(target: float, start: float, final: float) -> float:
    """If the job's rate ends short of the target, its two arms aim at the same share of what it can gain."""
    return target if final >= target else target_of(start, final)


def rounded_rate(rate: float) -> float:
    return float(f"{rate:.3g}")


@cache
def controller_digest() -> str:
    paths = [path for pattern in CONTROLLER for path in sorted(EXAMPLES.parent.glob(pattern))]
    return _digest([_without_prose(path).encode() for path in paths])


def _without_prose(path: Path) -> str:
    """A change to a comment or a docstring changes no run."""
    if path.suffix == ".toml":
        return json.dumps(read_settings(path), sort_keys=True)
    tree = ast.parse(path.read_bytes())
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
            node.body = [each for each in node.body if not _is_docstring(each)]
    return ast.unparse(tree)


def _is_docstring(node: ast.stmt) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def with_learner(scenario: ProvingScenario, **values: Any) -> ProvingScenario:
    return scenario.model_copy(update={"learner": scenario.learner.model_copy(update=values)})


def _digest(parts: list[bytes]) -> str:
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:12]


def _lock(name: str) -> FileLock:
    return FileLock(Path(tempfile.gettempdir()) / f"trimtab-proving-{_digest([name.encode()])}.lock")


def _rounded(value: Any) -> Any:
    return json.loads(json.dumps(value), parse_float=lambda text: float(f"{float(text):.4g}"))
