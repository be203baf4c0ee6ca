"""Gives each attempt the state to start from, once rollbacks and a resumed job's changes have been applied to it."""

from collections.abc import Callable
from dataclasses import replace

from controller.rate import after_collapse
from trimtab.live.checkpoints.changes import Change
from trimtab.live.checkpoints.kept_models import KeptModels
from trimtab.live.checkpoints.progress import Progress, at_the_start
from trimtab.live.checkpoints.resume import Resume
from trimtab.live.checkpoints.rollbacks import Rollbacks
from trimtab.live.checkpoints.store import Checkpoint, CheckpointStore
from trimtab.preflight.checks import CheckedJob
from trimtab.records.reading import iter_records
from trimtab.records.run_folder import RunFolder


class StartingPoint:
    def __init__(
        self, checked: CheckedJob, resume: Resume, folder: RunFolder, checkpoints: CheckpointStore, rollbacks: Rollbacks
    ) -> None:
        self._checked = checked
        self._resume = resume
        self._folder = folder
        self._checkpoints = checkpoints
        self._rollbacks = rollbacks
        self._change: Change | None = None
        self.earliest_step: int | None = None
        """The earliest step that an attempt has started from. The checkpoints up to it are an earlier process's."""

    def answer_last_alarm(self, say: Callable[[str], None]) -> int | None:
        """If a resumed run had ended collapsed, go back, with a lower rate unless the job brings one.

        A lowered `train.learning_rate` is used as it is, unless the rate was `autopilot`'s or a tuned policy's.
        Return the step after which the run's earlier models belong to a course that it has left.
        """
        if self._resume.false_alarm:
            return self._rollbacks.dismiss_alarm()
        ended = self._resume.collapsed
        if not ended:
            return None
        state = ended.controller
        follows_the_job = state.rate_mode == "job" and state.base_rate_scale == 1  # others would undo a lower rate
        lowered = self._resume.rate_lowered and follows_the_job and not self._checked.policy.learning_rate.value
        capped = state if lowered else after_collapse(state)
        to_step = self._rollbacks.go_back(ended.step, ended.time_s, capped, state.learning_rate_scale)
        rate = "the job's lower rate" if lowered else "a third of its rate at most"
        say(f"warning: the run had collapsed by step {ended.step}, so it goes back to step {to_step}, at {rate}")
        return to_step

    def state_of(self, checkpoint: Checkpoint | None) -> Progress:
        start = self._rollbacks.applied_to(checkpoint.progress if checkpoint else at_the_start(self._checked))
        self._change = None
        if checkpoint and (self.earliest_step is None or start.step <= self.earliest_step):
            if start.health.is_sound and not self._checkpoints.last_good(start.health.healthy_step):
                # A run that ended well may have kept nothing older, and must not have to go back to step 0.
                start = start.with_health(replace(start.health, healthy_step=start.step))
            self._change = self._resume.changes.since(start)
            start = self._change.applied_to(start)
        return self._resume.changes.stamped(start)

    def restored(self, step: int) -> None:
        """Record the resume. The records have just been rewound to this step, and any earlier line on it with them."""
        self.earliest_step = step if self.earliest_step is None else min(step, self.earliest_step)
        if self._change:
            if not self._change.held_out_comparable:
                KeptModels(self._folder.path).keep_for_good()
            evals = sum(1 for _ in iter_records(self._folder.path / "evals.jsonl"))
            self._folder.append("resumes", self._change.record(step, evals))
