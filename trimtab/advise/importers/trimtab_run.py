"""Reads the `steps.jsonl` of one of Trimtab's own runs, and gives the verdict that its terminal and its report give."""

import json
from collections import deque
from statistics import fmean

from trimtab.advise.advice import PHASES, Hints, Report
from trimtab.advise.coverage import unread_lines
from trimtab.advise.importers import Importer
from trimtab.records.bottleneck import RECENT_STEPS, bottleneck
from trimtab.records.step_record import WITHOUT_ROLLOUTS, StepRecord

TIMES = ("interval_s", "train_s", "publish_s")
MOST_STEPS = 10_000


class Reader(Importer):
    formats = "a run folder of Trimtab's, or its steps.jsonl"

    def __init__(self) -> None:
        super().__init__()
        self._steps: deque[StepRecord] = deque(maxlen=MOST_STEPS)
        self._damaged = 0

    def feed(self, line: str) -> None:
        if '"wanted_trainers"' in line:
            try:
                step = StepRecord.from_json(json.loads(line), WITHOUT_ROLLOUTS, needed=TIMES)
            except ValueError:
                self._damaged += 1
                return
            if step.interval_s > 0 and step.train_s >= 0 and step.publish_s >= 0:
                self._steps.append(step)

    def report(self, hints: Hints) -> Report | None:
        steps = list(self._steps)[-(hints.last_steps or RECENT_STEPS) :]
        if not steps:
            return None
        code, sentence = bottleneck(steps)
        step_s = fmean(step.interval_s for step in steps)
        train_s = fmean(step.train_s for step in steps)
        publish_s = fmean(step.publish_s for step in steps)
        verdict = "reward" if code == "rewards" else code
        # Rewards and environments run beside the samplers, so they cost a step only the wait that they cause.
        waited_for = verdict if verdict in ("reward", "environment") else "sampling"
        seconds: dict[str, float | None] = dict.fromkeys(PHASES)
        seconds |= {"sampling": 0.0, "training": train_s, "weight_sync": publish_s}
        seconds[waited_for] = max(0.0, step_s - train_s - publish_s)
        return Report(
            "trimtab",
            findings=[sentence],
            advice=[],
            unknown=["What a change would gain: the run's controller has its own predictions in decisions.jsonl."],
            steps=len(steps),
            bottleneck=verdict,
            seconds=seconds,
            details={"mode": None, "step_s": step_s, "staleness_mean": steps[-1].number("staleness_mean")},
            warnings=unread_lines(self._damaged),
        )
