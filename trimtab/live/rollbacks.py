"""Records each collapse that a run has undone, so that the lower learning rate outlasts a crash or a resume."""

from dataclasses import replace

from controller.state import State
from trimtab.checkpoints.progress import Progress
from trimtab.run_folder import RunFolder, read_records


class Rollbacks:
    """`rollbacks.jsonl` is never rewound, as the checkpoint that a run goes back to knows nothing of the collapse."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._records = read_records(folder.path / "rollbacks.jsonl")

    def __len__(self) -> int:
        return len(self._records)

    def add(self, step: int, time_s: float, to_step: int, collapsed: State) -> None:
        cause = collapsed.signals.health.collapse
        record = {"step": step, "time_s": time_s, "to_step": to_step, "rate_cap": collapsed.rate_cap, "cause": cause}
        self._folder.append("rollbacks", record)
        self._records.append(record)

    def applied_to(self, start: Progress) -> Progress:
        """Give a state from before the last collapse its lower rate. The run's clock keeps the time that was lost."""
        if start.controller.rollbacks >= len(self):
            return start
        last = self._records[-1]
        controller = start.controller.rolled_back(len(self), last["rate_cap"])
        return replace(start, controller=controller, time_s=last["time_s"])
