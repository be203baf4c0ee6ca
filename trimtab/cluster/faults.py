"""Records lost workers in `faults.jsonl`, and ends a run whose faults keep coming with no new step."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from ray.exceptions import RayTaskError

from trimtab.errors import RunError
from trimtab.records.reading import read_records
from trimtab.records.run_folder import RunFolder


class TrainerLost(Exception):
    """The trainer's state can't be trusted. The run goes back to its last checkpoint."""

    @classmethod
    def timed_out(cls, doing: str, timeout_s: float) -> "TrainerLost":
        return cls(f"{doing} took longer than cluster.timeout_s ({timeout_s:g} s)")


class Damaged(Exception):
    """A checkpoint's tensors can't be read, or aren't what was written."""


@dataclass
class Fault:
    step: int
    time_s: float
    what: str
    found_at: float = field(default_factory=time.monotonic)


class Faults:
    def __init__(self, folder: RunFolder, max_recoveries: int, say: Callable[[str], None]) -> None:
        self.count = len(read_records(folder.path / "faults.jsonl"))
        self._folder = folder
        self._max_recoveries = max_recoveries
        self._say = say
        self._open: list[Fault] = []
        self._step = 0
        self._time_s = 0.0
        self._furthest_step = self._since_furthest = 0

    def reached(self, step: int, time_s: float) -> None:
        """Note a step. Only a new step renews the budget of faults, or a recurring fault would loop for ever."""
        self._step = step
        self._time_s = time_s
        if step > self._furthest_step:
            self._furthest_step = step
            self._since_furthest = 0

    def rolled_back(self, step: int) -> None:
        """After a collapse is undone, the steps beyond this one are new again."""
        self._furthest_step = step
        self._since_furthest = 0

    @property
    def recovering(self) -> bool:
        return bool(self._open)

    def found(self, what: str, charged: bool = True) -> Fault:
        self.count += 1
        if charged:
            self._since_furthest += 1
        fault = Fault(self._step, self._time_s, what)
        self._open.append(fault)
        if self._since_furthest > self._max_recoveries:
            raise RunError(
                f"{what}. That makes {self._since_furthest} faults with no new step, which is over "
                "cluster.max_recoveries; see logs/ in the run folder"
            )
        self._say(f"warning: {what}. Recovering.")
        return fault

    def settle(self, only: Fault | None = None, recovered: bool = True) -> None:
        """Write the record of one open fault, or of all of them."""
        for fault in [each for each in self._open if only is None or each is only]:
            self._open.remove(fault)
            recovery_s = time.monotonic() - fault.found_at if recovered else None
            record = {"step": fault.step, "time_s": fault.time_s, "what": fault.what, "recovery_s": recovery_s}
            self._folder.append("faults", record)


def cause_of(error: BaseException) -> str:
    if isinstance(error, RayTaskError):
        return repr(error.cause)[:300]
    if "low on memory" in str(error):
        return "Ray killed it, as its node ran out of memory"
    return "it stopped answering" if isinstance(error, TimeoutError) else "its process died"
