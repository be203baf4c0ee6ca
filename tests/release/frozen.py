"""A copy of what a release stored, and the commands that the tests and the pins both run on it."""

import io
import json
import os
import runpy
import shutil
import signal
import time
import tomllib
from contextlib import chdir, redirect_stdout, suppress
from functools import cached_property
from http.client import HTTPException
from pathlib import Path
from unittest import mock

import tomlkit

import trimtab
from controller.retired import RETIRED
from tests import warm
from tests.release import surface
from tests.trimtab.commands import Command, free_port, records, settings, wait_for_steps
from trimtab.cli import app

FROZEN = Path(__file__).parent
RELEASES = ["0f06efd", "d3a4807"]
"""The oldest comes first."""
MADE_IN = "/srv/trimtab-release"
ROWS = 36
RESUMED_LEARNING_RATE = 1e-5
"""So low that the weights stay close to the ones that a resume loaded."""

COMMANDS = {
    "init": "init new-job",
    "run --dry-run": "run every-key/job.toml --dry-run",
    "plan": "plan scenario.toml",
    "plan RUN": "plan full-run",
    "calibrate RUN": "calibrate full-run --out=fitted-scenario.toml",
    "calibrate CSV": "calibrate latency.csv --out=fitted-curve.toml",
    "simulate": "simulate every-key/scenario.toml --policy=every-key/policy.toml --out=every-key-run",
    "compare": "compare scenario.toml --set=target_progress=1 --set=max_tokens=512",
    "tune": "tune scenario.toml --policy=base-policy.toml --out=tuned.toml --trials=1 --seeds=1 --jobs=1",
    "report": "report full-run lora-run simulated-run --out=report.html",
    "advise LOG": "advise other-frameworks/verl.log --trainers=4 --samplers=4",
    "advise METRICS": "advise other-frameworks/vllm.prom",
    "run --dry-run, with an environment": "run every-key/agent-job.toml --dry-run",
    "score": "score programs/rewards.toml programs/responses.jsonl",
    "export": "export full-run --step=best --out=best-model",
    "plan JOB": "plan every-key/job.toml --gpus=8 --response-tokens=8",
    "simulate, with a learner": "simulate every-key/learner-scenario.toml --out=learner-run",
    "tune --trials 0": "tune full-run --policy=autopilot --out=new-warm.toml --trials=0",
    "advise RUN": "advise full-run",
}
"""The ones whose `--json` keys are pinned, each from the first release that had it."""
DEPENDS_ON_DECISIONS = (
    "inputs.lend_s",
    "inputs.move_s",
    "inputs.proposed.episodes",
    "kl_by_lag.",
    "rate_change.",
    "counter trimtab_guarded_decisions_total",
)
"""A short live run may have other lags, and no lending, role move, guarded proposal or change of episodes or rate."""


def pinned(name, release):
    return json.loads((FROZEN / release / "pins" / f"{name}.json").read_text())


def certain(lines):
    """The lines of a pin that every live run has."""
    return {line for line in lines if not line.startswith(DEPENDS_ON_DECISIONS)}


def ever_pinned(name):
    """For a pin that has lists of lines under its keys, the lines of all the releases together."""
    lines = {}
    for release in RELEASES:
        for key, pin in pinned(name, release).items():
            lines.setdefault(key, set()).update(pin)
    return lines


def in_releases(pattern):
    """Each release's files that match, as pairs of the release and the path inside its folder."""
    folders = [FROZEN / release for release in RELEASES]
    return [(folder.name, str(file.relative_to(folder))) for folder in folders for file in sorted(folder.glob(pattern))]


def toml(path):
    return tomllib.loads(path.read_text())


def values(settings, prefix=""):
    """A settings file's values by their full keys, such as `phase.0.at`."""
    if isinstance(settings, dict | list):
        items = settings.items() if isinstance(settings, dict) else enumerate(settings)
        return {name: value for key, item in items for name, value in values(item, f"{prefix}{key}.").items()}
    return {prefix.removesuffix("."): settings}


def lost(stored, loaded, but=()):
    """The stored values that `loaded` lacks or has changed, leaving out the keys in `but`."""
    now = values(loaded)
    return {key: value for key, value in values(stored).items() if key not in but and now.get(key) != value}


def lost_of_policy(stored, loaded, but=()):
    """The same, but for retired keys, whose migration `tests/controller/test_retired.py` checks."""
    retired = [key for key in values(stored) if key.removeprefix("tune.").startswith(tuple(RETIRED))]
    return lost(stored, loaded, [*but, *retired])


def record_keys(run):
    """The keys in each JSON file of a run folder."""
    keys = {file.name: surface.key_paths(records(file)) for file in run.glob("*.jsonl")}
    return keys | {"summary.json": surface.key_paths(json.loads((run / "summary.json").read_text()))}


class Copy:
    def __init__(self, release, parent):
        self.release, self.frozen = release, FROZEN / release
        self.path = shutil.copytree(self.frozen, parent / "release")
        self._options = {"cwd": self.path, "env": {"XDG_CACHE_HOME": str(parent / "cache")}}
        self._answers = {}

    def start(self, *arguments):
        return Command(*arguments, "--json", **self._options)

    def answer(self, line):
        """The `--json` output of a command line that must succeed. Each is run once, in this process."""
        if line not in self._answers:
            output = io.StringIO()
            with chdir(self.path), mock.patch.dict(os.environ, self._options["env"]), redirect_stdout(output):
                status = app([*line.split(), "--json"], standalone_mode=False)
            assert status == 0, output.getvalue()
            self._answers[line] = json.loads(output.getvalue())
        return self._answers[line]

    def export(self, run, step):
        """An export has no `--set`, so it gets a copy of the run whose job names this copy's files."""
        moved = shutil.copytree(self.frozen / run, self.path / f"{run}-for-{step}")
        (moved / "job.toml").write_text((moved / "job.toml").read_text().replace(MADE_IN, str(self.path)))
        return self.answer(f"export {moved.name} --step={step} --out={moved.name}-model")

    def train(self, program, *arguments):
        """Call the `train` function of a user's program, in this process."""
        with chdir(self.path):
            runpy.run_path(program)["train"](*arguments)

    def interrupted_simulation(self):
        """The command, and the metrics that it served after 40 steps."""
        port, out = free_port(), self.path / "interrupted-run"
        endless = settings(target_progress=1000)
        command = self.start("simulate", "scenario.toml", f"--out={out}", f"--port={port}", "--speed=500", *endless)
        try:
            wait_for_steps(command, out, 40)
            series = surface.scrape(port)
        finally:
            command.process.send_signal(signal.SIGINT)
            command.wait()
        return command, series

    @cached_property
    def resumed_full_run(self):
        """By the command, and on one trainer rank where the checkpoint has two. Gives the summary and the metrics."""
        port = free_port()
        overrides = self._prepare_resume("full-run") | {"cluster.min_trainers": 1, "monitor.port": port}
        command = self.start("run", "full-run/job.toml", "--resume", *settings(**overrides))
        series = set()
        try:
            while command.process.poll() is None:
                with suppress(OSError, HTTPException):  # the port opens after the start, and closes before the end
                    series |= surface.scrape(port)
                time.sleep(0.1)
        finally:
            command.wait()
        assert command.status == 0, command.stderr
        return command.json, series

    def resume_lora_run(self):
        """By the Python API. Returns the summary."""
        run = self.path / "lora-run"
        with mock.patch.dict(os.environ, warm.environment()):
            return trimtab.run(run / "job.toml", out=run, overrides=self._prepare_resume("lora-run"), resume=True)

    def moved_paths(self, name):
        """The overrides that point a run's own job at this copy."""
        stored = values(toml(self.frozen / name / "job.toml"))
        paths = {key: value for key, value in stored.items() if str(value).startswith(MADE_IN)}
        return {key: value.replace(MADE_IN, str(self.path)) for key, value in paths.items()}

    def _prepare_resume(self, name):
        """Returns the overrides that point the run's own job at this copy, and end it with a whole epoch.

        The policy gains a scripted move after the first new step, since a decision to hold records no `inputs`. It
        also gains a bound on the batch, so that the run takes over ten more steps and records new samples.
        """
        run = self.path / name
        steps, rate = records(run / "steps.jsonl"), RESUMED_LEARNING_RATE
        policy = tomlkit.parse((run / "policy.toml").read_text())
        policy["script"] = tomlkit.array(f"[{{ step = {len(steps) + 1}, concurrency = 7 }}]")
        if policy["learning_rate"].get("mode") == "auto":
            rate /= policy["learning_rate"]["max_scale"]
        policy["batch_groups"]["max"] = batch = steps[-1]["batch_groups"]
        (run / "policy.toml").write_text(tomlkit.dumps(policy))
        groups = steps[-1]["ledger"]["issued"] + 11 * batch
        return self.moved_paths(name) | {
            "eval.every_steps": 2,
            "cluster.slots": 2,
            "start.trainers": 1,
            "train.steps": 1000,
            "train.max_groups": (groups // ROWS + 1) * ROWS,
            "train.learning_rate": rate,
        }

    def failed_run(self):
        """The frozen job under the tuned policy, with a reward that passes the check at the start and then raises."""
        (self.path / "broken.py").write_text("def score(response, answer):\n    return 1 / (response == answer)\n")
        overrides = settings(reward__function="broken.py:score", cluster__slots=2)
        return self.start("run", "job.toml", "--policy=tuned.toml", "--out=failed-run", *overrides).wait()
