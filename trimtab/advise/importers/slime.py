"""Reads slime's console log, in which the trainer and the rollout manager each print `perf N: {...}` for a step."""

import re
from dataclasses import replace

from trimtab.advise.advice import Hints, Report
from trimtab.advise.coverage import unread_lines, unread_steps
from trimtab.advise.diagnosis import diagnose
from trimtab.advise.dicts import Dicts
from trimtab.advise.fields import Values, picked, seat_share, total
from trimtab.advise.importers import Importer
from trimtab.advise.learning import Curves
from trimtab.advise.timings import UNKNOWN_MODE, Mode, Run, Step

LEAD = re.compile(r"(perf|rollout)\s*(\d{1,12}):\s*$")
REWARD = "rollout/raw_reward"
PRINTED_ARGUMENT = re.compile(r"\s([a-z_]{1,60}) \.{2,} (\S{1,40})$")
"""A line of the arguments that Megatron prints at the start."""
FLAG = re.compile(r"(?<!\S)(--[a-z-]{1,60})(?:[ =](\d[\d.]{0,11}))?(?!\S)")
WAIT = "perf/train_wait_time"
TRAIN = "perf/train_time"
ROLLOUT = "perf/rollout_time"
SYNC = "perf/update_weights_time"
SAVE = "perf/save_model_time"
PREPARE = "perf/data_preprocess_time"
OFFLOADING = ("perf/sleep_time", "perf/wake_up_time")
TOOLS = "perf/longest_sample_non_generation_time"
LENGTHS = ("rollout/response_len/mean", "rollout/response_len/max")
KEPT = (WAIT, TRAIN, ROLLOUT, SYNC, SAVE, PREPARE, TOOLS, *OFFLOADING, *LENGTHS)
OVERLAP_SHARE = 0.1
"""The roles overlap if at least this share of the shorter one's time is hidden behind the other."""

SPLIT = ("--actor-num-nodes x --actor-num-gpus-per-node: {trainers}", "--rollout-num-gpus: {samplers}")
SETTINGS = {
    "faster_sync": ("raise --update-weight-buffer-size",),
    "overlap": ("run train_async.py in place of train.py, without --colocate",),
    "go_asynchronous": ("run train_async.py in place of train.py, without --colocate", *SPLIT),
    "move_gpus": SPLIT,
    "faster_sampling": ("raise --sglang-server-concurrency", "raise --sglang-mem-fraction-static"),
    "faster_training": ("--use-dynamic-batch-size", "raise --max-tokens-per-gpu", "--balance-data"),
    "faster_environment": ("give the slow calls in your --custom-generate-function-path a timeout",),
    "faster_checkpoint": ("raise --save-interval", "--async-save"),
    "sync_less_often": ("with train_async.py, double --update-weights-interval",),
}


class Reader(Importer):
    formats = "slime's console log"

    def __init__(self) -> None:
        super().__init__()
        self._dicts = Dicts(WAIT, TRAIN, ROLLOUT, REWARD)
        self.curves = Curves(rewards=REWARD, entropy="rollout/entropy")
        self._flags: dict[str, str] = {}
        self._rows: dict[int, Values] = {}
        self._repeated: set[int] = set()

    def feed(self, line: str) -> None:
        for lead, row in self._dicts.feed(line):
            if match := LEAD.search(lead):
                self.add_row(int(match[2]), row)
        if " .." in line and (argument := PRINTED_ARGUMENT.search(line)):
            self._flags["--" + argument[1].replace("_", "-")] = argument[2]
        elif "--actor-num-" in line:  # the command, as a script echoes it
            self._flags |= {flag: value or "True" for flag, value in FLAG.findall(line)}

    def add_row(self, number: int, row: Values) -> None:
        number = int(row.get("rollout/step", number))
        self.curves.add(number, row)
        if row.keys().isdisjoint((WAIT, TRAIN, ROLLOUT)):
            return
        known = self._rows.setdefault(number, {})
        if WAIT in row and known.get(WAIT, row[WAIT]) != row[WAIT]:
            self._repeated.add(number)
            known.pop(SAVE, None)  # the later attempt may not have saved
        known.update(picked(row, *KEPT))

    def report(self, hints: Hints) -> Report | None:
        whole = {number: row for number, row in sorted(self._rows.items()) if WAIT in row and TRAIN in row}
        rows = list(whole.values())
        steps = [_step(row) for row in rows]
        overlapped = _overlapped(rows)
        if overlapped is False:
            steps = [replace(step, staleness=0.0, batch_s=None) for step in steps]
        trainers, samplers = self._gpus(hints)
        mode = _mode(rows, samplers, overlapped)
        unknown = ["What the reward costs, and validation: slime counts them in the wait for samples."]
        if mode is None:
            unknown.append(UNKNOWN_MODE)
        logged = [number for number, row in self._rows.items() if WAIT in row or TRAIN in row]
        warnings = unread_steps(whole, logged, self._repeated) + unread_lines(self._dicts.cut)
        return diagnose(Run("slime", steps, mode, SETTINGS, trainers, samplers, unknown, warnings, self._flags), hints)

    def shortfall(self) -> str | None:
        return f"It has slime's timers, but no step has both {WAIT} and {TRAIN}." if self._rows else None

    def _gpus(self, hints: Hints) -> tuple[int | None, int | None]:
        counts = {flag: int(value) for flag, value in self._flags.items() if value.isdecimal()}
        trainers = counts.get("--actor-num-nodes", 1) * counts.get("--actor-num-gpus-per-node", 0)
        samplers = 0 if self._flags.get("--colocate") == "True" else counts.get("--rollout-num-gpus")
        return hints.trainers or trainers or None, samplers if hints.samplers is None else hints.samplers


def _waiting_s(row: Values) -> float:
    """`train_wait_time` runs from the end of one training to the next, so it includes the trainer's other timers."""
    waiting_s = max(0.0, row[WAIT] - (total(row, SYNC, SAVE, PREPARE, *OFFLOADING) or 0.0))
    return min(waiting_s, row.get(ROLLOUT, waiting_s))


def _step(row: Values) -> Step:
    waiting_s = _waiting_s(row)
    batch_s = row.get(ROLLOUT)
    tools_s = row.get(TOOLS)
    environment_s = waiting_s * min(1.0, tools_s / batch_s) if batch_s and tools_s else None
    return Step(
        sampling=waiting_s - (environment_s or 0.0),
        training=row[TRAIN] + row.get(PREPARE, 0.0),
        weight_sync=row.get(SYNC),
        logged_s=row[WAIT] + row[TRAIN],
        seat_share=seat_share(row, *LENGTHS),
        environment=environment_s,
        checkpoint=row.get(SAVE),
        batch_s=batch_s,
        batch_off_gpu_s=tools_s,
        offload_s=total(row, *OFFLOADING),
        longest_tokens=row.get(LENGTHS[1]),
    )


def _overlapped(rows: list[Values]) -> bool | None:
    """Says whether rollouts ran during training, or returns None if the log doesn't time them."""
    timed = [row for row in rows if ROLLOUT in row]
    if not timed:
        return None
    hidden_s = sum(row[ROLLOUT] - _waiting_s(row) for row in timed)
    return hidden_s > OVERLAP_SHARE * sum(min(row[ROLLOUT], row[TRAIN]) for row in timed)


def _mode(rows: list[Values], samplers: int | None, overlapped: bool | None) -> Mode | None:
    if overlapped or samplers:
        return "asynchronous"
    offloads = any(key in row for row in rows for key in OFFLOADING)
    return "synchronous" if offloads or samplers == 0 else None
