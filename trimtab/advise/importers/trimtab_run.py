"""Reads the `steps.jsonl` of one of Trimtab's own runs, and gives the verdict that its terminal and its report give."""

import json
from collections import deque
from statistics import fmean
from typing import Any

from trimtab.advise.advice import PHASES, Hints, Report
from trimtab.advise.coverage import unread_lines
from trimtab.advise.importers import Importer
from trimtab.records.bottleneck import RECENT_STEPS, bottleneck

TIMES = ("interval_s", "train_s", "publish_s")
BULK = ("response_tokens", "prompt_ids")
MOST_STEPS = 10_000


class Reader(Importer):
    formats = "a run folder of Trimtab's, or its steps.jsonl"

    def __init__(self) -> None:
        self._steps: deque[dict[str, Any]] = deque(maxlen=MOST_STEPS)
        self._damaged = 0

    def feed(self, line: str) -> None:
        if '"wanted_trainers"' in line:
            try:
                record = json.loads(line)
                if all(record[key] >= 0 for key in TIMES) and record["interval_s"]:
                    self._steps.append({key: value for key, value in record.items() if key not in BULK})
            except (ValueError, KeyError, TypeError):
                self._damaged += 1

    def report(self, hints: Hints) -> Report | None:
        if not (steps := list(self._steps)[-(hints.last_steps or RECENT_STEPS) :]):
            return None
        code, sentence = bottleneck(steps)
        step_s, train_s, publish_s = (fmean(step[key] for step in steps) for key in TIMES)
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
            details={"mode": None, "step_s": step_s, "staleness_mean": steps[-1].get("staleness_mean")},
            warnings=unread_lines(self._damaged),
        )
