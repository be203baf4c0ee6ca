"""Does the work of `trimtab run`: checks the job, starts Ray and the driver, and writes the summary."""

import asyncio
import contextlib
import time
import traceback
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from controller.policy import Policy
from trimtab.cluster.ray_cluster import joined_cluster, private_cluster, smallest_store_bytes
from trimtab.config.job import Cluster, Job, load_job
from trimtab.config.policy_file import load_policy, starting_values
from trimtab.config.trainer_settings import lora_of
from trimtab.data.model_files import local_weights
from trimtab.errors import InputError, RunError
from trimtab.live.checkpoints.fork import check_is_fork_of, checkpoint_to_fork, forked
from trimtab.live.checkpoints.progress import Progress, at_the_start
from trimtab.live.checkpoints.resume import Resume, folder_to_resume, plan_resume
from trimtab.live.checkpoints.same_model import weights_fingerprint
from trimtab.live.stop_signals import signals_interrupt
from trimtab.monitoring.monitors import Monitors
from trimtab.monitoring.terminal import Terminal
from trimtab.preflight.checks import CheckedJob, preflight
from trimtab.preflight.machines import Machine, joined_machines, named_machine, this_machine
from trimtab.preflight.preview import describe_data
from trimtab.preflight.storage import storage_warnings
from trimtab.records.run_folder import RunFolder, choose_folder
from trimtab.scheduling.control_loop import Listener
from trimtab.scheduling.ledger import Ledger

DRY_RUN_REWARD_ROWS = 50

Summary = dict[str, Any]


def checked_job(job: Job, policy: Policy, reward_rows: int = 1) -> CheckedJob:
    with contextlib.ExitStack() as stack:
        return preflight(job, policy, lambda cluster: survey(cluster, stack), reward_rows=reward_rows)


def dry_run(job_file: Path, policy: str | None, overrides: Iterable[str]) -> dict[str, Any]:
    job = load_job(job_file, overrides)
    chosen = load_policy(policy or "default")
    check = partial(preflight, survey=named_machine) if job.cluster.gpu else checked_job
    checked = check(job, chosen, reward_rows=DRY_RUN_REWARD_ROWS)
    start = at_the_start(checked)
    return describe_data(checked) | {
        "learning_rate": job.train.learning_rate * start.controller.learning_rate_scale,
        "batch_groups": start.knobs.batch_groups,
        "layout": _layout(checked),
        "memory": checked.memory,
        "algorithm": job.algorithm.resolved().model_dump(exclude_none=True),
    }


class Launch:
    """One `trimtab run`. The constructor loads the job and chooses the run folder, but writes nothing."""

    def __init__(
        self,
        job_file: Path,
        overrides: Iterable[str],
        out: Path | None,
        resume: bool = False,
        false_alarm: bool = False,
        source: Path | None = None,
        source_step: int | None = None,
        only_evaluates: bool = False,
    ) -> None:
        """`source` is the run to fork. It is ignored if the fork is being resumed, so that one command does both."""
        name = job_file.resolve().parent.name if job_file.stem == "job" else job_file.stem
        self.job = load_job(job_file, overrides)
        self.terminal = Terminal(line_every_s=self.job.monitor.line_every_s)
        resumed = folder_to_resume(job_file, out, name) if resume else None
        if false_alarm and not resumed:
            raise InputError("--false-alarm is for a run that has collapsed; add --resume, and name it with --out")
        self._false_alarm = false_alarm
        if source_step is not None and not source:
            raise InputError("--from-step is for a fork; name its run with --from")
        if source and resumed:
            check_is_fork_of(resumed, source)
        self._fork = checkpoint_to_fork(source, source_step) if source and not resumed else None
        self._only_evaluates = only_evaluates
        self.resuming = bool(resumed or self._fork)
        self.path = resumed or choose_folder(out, f"{name}-eval" if only_evaluates else name)
        if resume and not resumed:
            self.terminal.say(f"{self.path} holds no run yet, so this is its start.")

    def policy(self, given: str | None) -> Policy:
        """Load the given policy. With none given, a resume or a fork keeps the run's, with any edits."""
        own = (self._fork.path.parents[1] if self._fork else self.path) / "policy.toml"
        return load_policy(given or (str(own) if self.resuming and own.exists() else "default"))

    def train(self, policy: Policy) -> Summary:
        started = time.monotonic()
        say = self.terminal.say
        with contextlib.ExitStack() as stack:
            monitors = stack.enter_context(contextlib.closing(Monitors(self.job.monitor, say)))
            with forked(self._fork, self.path) if self._fork else contextlib.nullcontext():
                weights, resume = self._check(policy, stack)
            checked = self.checked
            earlier = resume.progress if resume else None
            stack.enter_context(signals_interrupt())
            ended = (resume.collapsed or earlier) if resume else None
            self._started = started - (ended.wall_s if ended else 0)
            folder = RunFolder(self.path, checked.job, checked.policy, self.resuming)
            say(f"Starting {_layout(checked)}; {len(checked.train.dataset)} prompts.")
            say(f"Writing to {self.path}")
            train = checked.job.train
            if not earlier and (start := starting_values(checked.policy, train.learning_rate, train.max_learning_rate)):
                say(start)
            summary = {"status": "failed", "simulated": False, **_figures_of(earlier)}
            try:
                self._drive(weights, resume, folder, monitors, summary)
            except (KeyboardInterrupt, SystemExit):  # Ray turns a SIGTERM during start-up into SystemExit
                summary["status"] = "interrupted"
            except Exception as error:
                if isinstance(error, InputError) and folder.withdraw():
                    raise
                summary["error"] = self._explain(error)
                if isinstance(error, InputError):
                    self._close(folder, summary)
                    raise
            return self._close(folder, summary)

    def _drive(
        self, weights: str, resume: Resume | None, folder: RunFolder, monitors: Monitors, summary: Summary
    ) -> None:
        checked = self.checked
        terminal = self.terminal
        logs = self.path / "logs"
        logs.mkdir(exist_ok=True)
        terminal.log_to(logs / "driver.log")
        monitors.start(self.path, checked.job.model_dump())
        with terminal, cluster_for(checked, self.path), (logs / "rewards.log").open("ab") as reward_log:
            from trimtab.live.driver import Driver  # imports Ray, which must come after the cluster's settings

            for warning in storage_warnings(checked, self.path, smallest_store_bytes()):
                terminal.say(f"warning: {warning}")
            listeners: list[Listener] = [folder, terminal, monitors]
            given = checked, weights, folder, listeners, terminal.say, self._wall_s, reward_log
            driver = Driver(*given, resume=resume, only_evaluates=self._only_evaluates)
            try:
                summary["status"] = asyncio.run(driver.run())
            finally:
                summary |= driver.figures()

    def _check(self, policy: Policy, stack: contextlib.ExitStack) -> tuple[str, Resume | None]:
        """Make every check, writing nothing. Return the model's folder, and how a resume goes on."""
        checked = preflight(self.job, policy, lambda cluster: survey(cluster, stack), self.resuming)
        weights = local_weights(checked.job.model.name, checked.job.model.revision)
        say = self.terminal.say
        stays_in_use = lora_of(self.job) or self.job.algorithm.kl_coef
        self.checked = replace(checked, base_fingerprint=weights_fingerprint(weights) if stays_in_use else None)
        resume = None
        if self.resuming:
            resume = plan_resume(self.path, self.checked, self.job.start, weights, self._false_alarm, say)
        adaptations = () if resume and resume.progress else checked.adaptations
        for warning in (*checked.warnings, *adaptations):
            say(f"warning: {warning}")
        return weights, resume

    def _close(self, folder: RunFolder, summary: Summary) -> Summary:
        updates = folder.count_updates()
        if summary["steps"] and not updates:
            self.terminal.say(
                f"warning: none of the {summary['steps']} steps changed the model, because in every group the rewards "
                "were equal or the gradient wasn't finite; see samples.jsonl"
            )
        return folder.close(
            summary | {"wall_s": self._wall_s(), "updates": updates, "warnings": self.terminal.warnings}
        )

    def _explain(self, error: Exception) -> str:
        with contextlib.suppress(OSError):
            (self.path / "error.txt").write_text(traceback.format_exc())
        return str(error) if isinstance(error, InputError | RunError) else f"{error!r}; see {self.path / 'error.txt'}"

    def _wall_s(self) -> float:
        return time.monotonic() - self._started


def cluster_for(checked: CheckedJob, run_folder: Path | None) -> contextlib.AbstractContextManager[None]:
    """A private Ray cluster of the job's size, or nothing if the job has joined one."""
    if checked.job.cluster.address:
        return contextlib.nullcontext()
    devices = checked.limits.slots * checked.job.cluster.gpus_per_slot
    return private_cluster(devices, devices if checked.machine.on_cuda else 0, run_folder)


def survey(cluster: Cluster, stack: contextlib.ExitStack) -> Machine:
    if cluster.address is None:
        return this_machine(cluster.device)
    stack.enter_context(joined_cluster(cluster.address))
    return joined_machines(cluster)


def _figures_of(earlier: Progress | None) -> Summary:
    """Return the figures for the summary of a run that ends before its first attempt."""
    if earlier is None:
        return {"steps": 0, "role_moves": 0, "groups": Ledger().counts()}
    return {"steps": earlier.step, "role_moves": earlier.role_moves, "groups": Ledger(earlier.closed).counts()}


def _layout(checked: CheckedJob) -> str:
    job = checked.job
    cluster = checked.job.cluster
    limits = checked.limits
    trainers = checked.policy.starting_knobs(job.start.knobs(limits), limits).trainers
    size = f" of {cluster.gpus_per_slot} devices" if cluster.gpus_per_slot > 1 else ""
    cap = f" at {cluster.cpu_share:.2g} core each" if cluster.cpu_share else ""
    lora = f", with LoRA rank {job.model.lora_rank}" if job.model.lora_rank else ""
    return (
        f"{limits.slots} {cluster.device.upper()} slots{size}{cap}, {trainers} training, "
        f"on the {job.rollout.engine} engine in {job.model.dtype}{lora}"
    )
