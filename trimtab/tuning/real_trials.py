"""A job file as a tuning source: each trial is a real run, and all runs get the same time."""

import json
import math
import subprocess
import tempfile
import threading
from concurrent.futures import Future
from pathlib import Path
from statistics import geometric_mean
from typing import Any, Literal, NamedTuple

from optuna import TrialPruned

from controller.policy import Policy
from trimtab import api
from trimtab.errors import InputError, RunError
from trimtab.inputs.settings import as_toml
from trimtab.job import Eval, Job, Monitor
from trimtab.run_folder import read_records
from trimtab.simulation.calibrate_phases import Step, noise_groups
from trimtab.tuning.estimator import goodput, progress

Objective = Literal["goodput", "eval"]

JUDGED_FROM_SHARE = 0.4
CLEARLY_BEHIND = 0.6
"""A trial is pruned when it has made less than this share of the default policy's progress by the same time."""
WATCH_INTERVAL_S = 1.0


class Reference(NamedTuple):
    """The default policy's run on one seed. Its noise scale is used for every trial on that seed."""

    steps: list[Step]
    noise_groups: float
    eval_reward: float


class RealRuns:
    simulated = False

    def __init__(self, path: Path, job: Job, seconds: float, objective: Objective) -> None:
        if objective == "eval" and job.eval.path is None:
            raise InputError(f"--objective eval needs a held-out set, and {path} has no eval.path")
        self.path, self._seconds, self._objective = path, seconds, objective
        ends = {"steps": None, "max_groups": None, "target_reward": None, "max_time_s": seconds}
        overrides = {"monitor": Monitor(), "eval": job.eval if objective == "eval" else Eval()}
        self._job = job.updated(train={**ends, "keep_checkpoints": 0}).model_copy(update=overrides)
        self.identity = f"{self._job.model_dump_json(exclude_defaults=True)} {objective}"
        self._references: dict[int, Reference] = {}
        self._making_reference = threading.Lock()

    def speed(self, policy: Policy, seed: int, may_prune: bool) -> Future[float]:
        """Runs the job in the calling thread, and returns a future that is already done."""
        with self._making_reference:
            if seed not in self._references:
                steps, reward = self._run(Policy(), seed, None)
                noise = noise_groups(steps) or geometric_mean(step["groups"] for step in steps)
                self._references[seed] = Reference(steps, noise, reward)
        reference = self._references[seed]
        steps, reward = reference.steps, reference.eval_reward
        if policy.model_copy(update={"tune": {}}) != Policy():
            steps, reward = self._run(policy, seed, reference if may_prune else None)
        result: Future[float] = Future()
        if self._objective == "eval":  # a reward may be zero or negative, so score the difference, not the ratio
            result.set_result(math.exp((reward - reference.eval_reward) / max(abs(reference.eval_reward), 0.1)))
        else:
            result.set_result(goodput(steps, reference.noise_groups))
        return result

    def _run(self, policy: Policy, seed: int, rival: Reference | None) -> tuple[list[Step], float]:
        # The folder is beside the job, not in /tmp, because all machines of a cluster must share a run folder.
        with tempfile.TemporaryDirectory(prefix=".trial-", dir=self.path.parent) as scratch:
            job_file, policy_file, out = (Path(scratch).resolve() / name for name in ("job.toml", "policy.toml", "run"))
            job = self._job.updated(train={"seed": seed}, cluster={"max_recoveries": 0})  # a fault spoils the timing
            job_file.write_text(as_toml(job), encoding="utf-8")
            policy_file.write_text(as_toml(policy), encoding="utf-8")
            summary = self._watch(api.command(job_file, policy=policy_file, out=out), out / "steps.jsonl", rival)
            if summary.get("status") != "finished" or summary.get("faults"):
                cause = summary.get("error") or summary.get("status") or "its process died"
                cause = "it lost a worker" if cause == "finished" else cause
                raise RunError(f"a run of {self.path} gave no score: {cause}")
            if self._objective == "eval" and summary.get("eval_reward_last") is None:
                raise RunError(f"a run of {self.path} gave no score: its last evaluation failed")
            return read_records(out / "steps.jsonl"), summary.get("eval_reward_last") or 0.0

    def _watch(self, command: list[str], steps_file: Path, rival: Reference | None) -> dict[str, Any]:
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
            try:
                while True:
                    try:
                        return dict(json.loads(process.communicate(timeout=WATCH_INTERVAL_S)[0] or "{}"))
                    except subprocess.TimeoutExpired:
                        if rival and is_behind(read_records(steps_file), rival, self._seconds):
                            raise TrialPruned from None
            finally:
                process.terminate()
                process.communicate()


def is_behind(steps: list[Step], rival: Reference, seconds: float) -> bool:
    if not steps or (now := steps[-1]["time_s"]) < JUDGED_FROM_SHARE * seconds:
        return False
    ours, theirs = (
        sum(progress(step, rival.noise_groups) for step in run if step["time_s"] <= now) for run in (steps, rival.steps)
    )
    return ours < CLEARLY_BEHIND * theirs
