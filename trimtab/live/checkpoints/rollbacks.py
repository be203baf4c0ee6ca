"""Takes a run back to its state before a collapse, and forward again if the user says that the alarm was false.

Going back deletes nothing. It renames the later checkpoints and models, and `rollbacks.jsonl` has their new names:
`step-N.collapsed-1` for a checkpoint, and `step-N.undone-1` for a kept model.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any

from controller.state import State
from trimtab.errors import InputError
from trimtab.live.checkpoints.kept_models import KeptModels
from trimtab.live.checkpoints.progress import Progress
from trimtab.live.checkpoints.store import Checkpoint, CheckpointStore
from trimtab.records.reading import read_records
from trimtab.records.run_folder import RunFolder


class Rollbacks:
    """`rollbacks.jsonl` is never rewound, as the checkpoint that a run goes back to knows nothing of the collapse."""

    def __init__(self, folder: RunFolder, checkpoints: CheckpointStore) -> None:
        self._folder = folder
        self._checkpoints = checkpoints
        self._models = KeptModels(folder.path)
        self._records = read_records(folder.path / "rollbacks.jsonl")

    def __len__(self) -> int:
        return len(self._records)

    def go_back(self, step: int, time_s: float, collapsed: State, rate_scale: float) -> int:
        """Leave a good checkpoint as the latest, and return its step.

        `collapsed` has the cap for the rest of the run, and `rate_scale` is the rate's multiple before that cap.
        """
        health = collapsed.signals.health
        good = self._checkpoints.last_good(health.healthy_step)
        to_step = good.progress.step if good else 0
        renamed = self._checkpoints.undo_after(to_step, "collapsed") | self._models.undo_after(to_step)
        record = {
            "step": step,
            "time_s": time_s,
            "to_step": to_step,
            "rate_cap": collapsed.rate_cap,
            "cause": health.collapse,
            "rate_scale": rate_scale,
            "set_aside": [[self._inside(path) for path in pair] for pair in renamed.items()],
            "kept_records": good.progress.records if good else {},
            "undone_records": self._folder.mark_undone(),
        }
        self._folder.append("rollbacks", record)
        self._records.append(record)
        return to_step

    def applied_to(self, start: Progress) -> Progress:
        """Give a state from before the last collapse its lower rate. The run's clock keeps the time that was lost."""
        if start.controller.rollbacks >= len(self):
            return start
        last = self._records[-1]
        controller = start.controller.rolled_back(len(self), last["rate_cap"])
        return replace(start, controller=controller, time_s=last["time_s"])

    def dismiss_alarm(self) -> int | None:
        """Make the checkpoint of the last alarm the latest, with its reward as the new baseline.

        Rollbacks that the run never got beyond had the same cause, so their cuts of the rate are taken back too.
        If that reverses a rollback, return the step at which the two courses of the run parted.
        """
        alarm = checkpoint_of_alarm(self._folder.path)
        parted_at = None
        if alarm.path not in self._checkpoints.paths():
            parted_at = self._records[-1]["to_step"]
            alarm = self._go_forward(alarm)
        progress = alarm.progress
        state = alarm.progress.controller
        while self._records and self._records[-1]["step"] > state.signals.health.healthy_step:
            scale = self._records.pop().get("rate_scale", state.learning_rate_scale)
            state = replace(state, learning_rate_scale=scale, rate_target=scale)
        state = replace(state, rollbacks=len(self), rate_cap=self._records[-1]["rate_cap"] if self._records else None)
        self._folder.keep_first("rollbacks", len(self))
        health = progress.health.afresh(progress.step).without_held_out()
        progress = replace(progress, controller=state).with_health(health)
        self._checkpoints.amend(alarm.path, progress)
        return parted_at

    def _go_forward(self, alarm: Checkpoint) -> Checkpoint:
        """Reverse the last rollback. What the run has done since is set aside in its turn."""
        run = self._folder.path
        last = self._records[-1]
        self._checkpoints.undo_after(last["to_step"], "undone")
        self._models.undo_after(last["to_step"])
        self._folder.rewind(last["kept_records"])
        self._folder.bring_back(last["undone_records"], alarm.progress.records)
        for name, aside in last["set_aside"]:
            if (run / aside).exists():
                (run / aside).rename(run / name)
        return alarm._replace(path=self._checkpoints.path(alarm.progress.step))

    def _inside(self, path: Path) -> str:
        return str(path.relative_to(self._folder.path))


def checkpoint_of_alarm(run: Path) -> Checkpoint:
    """Return the state in which the run ended collapsed, or else that of its last rollback. It changes nothing."""
    store = CheckpointStore(run, 0, print)
    latest = store.peek()
    if latest and latest.progress.health.collapse:
        return latest
    records = read_records(run / "rollbacks.jsonl")
    last: dict[str, Any] = records[-1] if records else {}
    if alarm := store.last_readable([run / aside for _, aside in last.get("set_aside", ())]):
        return alarm
    raise InputError(f"the run in {run} has no checkpoint of a collapse to go on from; resume without --false-alarm")
