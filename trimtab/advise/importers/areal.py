"""Reads AReaL's console log, which prints `Train step N/M done.` and then a table with that step's timers."""

import re

from trimtab.advise.advice import Hints, Report
from trimtab.advise.coverage import unread_steps
from trimtab.advise.diagnosis import diagnose
from trimtab.advise.fields import NUMBER, Values, amounts, total
from trimtab.advise.importers import Importer
from trimtab.advise.timings import Mode, Run, Step

PREFIX = "timeperf/"
# A cell's border is any run of symbols, as the log's encoding may have garbled it.
ENTRY = re.compile(
    rf"Train\s*step\s*(\d{{1,12}})/\d+\s*done|{PREFIX}(\w+)[^\w+-]{{1,200}}({NUMBER})(?=\s*[^\w\s.+-])", re.ASCII
)
LONGEST_ENTRY = 300
NEEDED = {"rollout", "train_step"}
FORWARD = ("critic_values", "ref_logp", "teacher_logp", "recompute_logp")
TRAINING = (*FORWARD, "compute_advantage", "train_step", "critic_train_step")
SAVING = ("save", "checkpoint_for_recover")
HOUSEKEEPING = re.compile(r"clear_batches|rollout_(pause|continue|resume).*|.*_(on|off)load")

SETTINGS = {
    "faster_sync": ('actor.weight_update_mode = "xccl", not "disk"',),
    "move_gpus": ("the GPUs in actor.backend: {trainers}", "the GPUs in rollout.backend: {samplers}"),
    "faster_sampling": ("raise rollout.max_concurrent_rollouts", "raise rollout.max_head_offpolicyness"),
    "faster_training": (
        "raise actor.mb_spec.max_tokens_per_mb",
        "where memory allows, actor.gradient_checkpointing = false",
    ),
    "faster_checkpoint": ("raise saver.freq_steps or saver.freq_secs", "raise recover.freq_steps or recover.freq_secs"),
}


class Reader(Importer):
    formats = "AReaL's console log"

    def __init__(self) -> None:
        super().__init__()
        self._rows: dict[int, Values] = {}
        self._replaced: dict[int, Values] = {}
        self._number = 0
        self._rest = ""

    def feed(self, line: str) -> None:
        text = self._rest + line  # an entry may have been wrapped
        end = 0
        if PREFIX in text or ("Train" in text and "done" in text):
            for match in ENTRY.finditer(text):
                self._read(*match.groups())
                end = match.end()
        self._rest = text[max(end, len(text) - LONGEST_ENTRY) :]

    def add_row(self, number: int, row: Values) -> None:
        if timers := {key.removeprefix(PREFIX): value for key, value in row.items() if key.startswith(PREFIX)}:
            self._rows.setdefault(number, {}).update(timers)

    def report(self, hints: Hints) -> Report | None:
        whole = {number: row for number, row in sorted(self._rows.items()) if row.keys() >= NEEDED}
        rows = list(whole.values())
        if len(rows) > 1 and all(rows[-1].keys() < row.keys() for row in rows[:-1]):
            whole.popitem()  # the log ends inside this table
        shared = hints.samplers == 0 or any("rollout_offload" in row for row in rows)
        mode: Mode = "colocated" if shared else "asynchronous"
        repeated = [number for number, row in self._replaced.items() if row != self._rows[number]]
        unknown = [
            "What the reward and the environment cost: AReaL counts them in the wait for samples.",
            "What happens between AReaL's timers: it logs no time for a whole step.",
        ]
        steps = [_step(row) for row in whole.values()]
        warnings = unread_steps(whole, self._rows, repeated)
        return diagnose(Run("areal", steps, mode, SETTINGS, hints.trainers, hints.samplers, unknown, warnings), hints)

    def shortfall(self) -> str | None:
        needed = f"{PREFIX}rollout and {PREFIX}train_step"
        return f"It looks like AReaL's, but no step has both {needed}." if self._rows else None

    def _read(self, number: str | None, timer: str, seconds: str) -> None:
        if number:
            self._number = int(number)
            if earlier := self._rows.get(self._number):
                self._replaced[self._number] = earlier
            self._rows[self._number] = {}
            return
        if timer in self._rows.get(self._number, {}):  # the line that numbers this table is missing
            self._number += 1
        self._rows.setdefault(self._number, {}).update(amounts({timer: float(seconds)}))


def _step(row: Values) -> Step:
    phases = ("rollout", *TRAINING, "update_weights", *SAVING)
    return Step(
        sampling=row["rollout"],
        training=total(row, *TRAINING) or 0.0,
        weight_sync=row.get("update_weights"),
        logged_s=total(row, *phases, *filter(HOUSEKEEPING.fullmatch, row)),
        checkpoint=total(row, *SAVING),
        validation_s=row.get("eval"),
    )
