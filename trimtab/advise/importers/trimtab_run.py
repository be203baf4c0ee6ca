"""Reads the `steps.jsonl` of one of Trimtab's own runs, and gives the verdict that its terminal and its report give."""

import contextlib
import json
from collections import deque
from statistics import fmean
from typing import Any

from trimtab.advise.advice import Hints, Report
from trimtab.monitoring.bottleneck import RECENT_STEPS, bottleneck

TIMES = ("interval_s", "train_s", "publish_s")
BULK = ("response_tokens", "prompt_ids")
MOST_STEPS = 10_000


class Reader:
    formats = "a run folder of Trimtab's, or its steps.jsonl"

    def __init__(self) -> None:
        self._steps: deque[dict[str, Any]] = deque(maxlen=MOST_STEPS)

    def feed(self, line: str) -> None:
        if '"wanted_trainers"' in line:
            with contextlib.suppress(ValueError, KeyError, TypeError):
                record = json.loads(line)
                if all(record[key] >= 0 for key in TIMES) and record["interval_s"]:
                    self._steps.append({key: value for key, value in record.items() if key not in BULK})

    def report(self, hints: Hints) -> Report | None:
        if not (steps := list(self._steps)[-(hints.last_steps or RECENT_STEPS) :]):
            return None
        code, sentence = bottleneck(steps)
        step_s, train_s, publish_s = (fmean(step[key] for step in steps) for key in TIMES)
        return Report(
            "trimtab",
            findings=[sentence],
            advice=[],
            unknown=["What a change would gain: the run's controller has its own predictions in decisions.jsonl."],
            steps=len(steps),
            bottleneck="reward" if code == "rewards" else code,
            seconds={"sampling": max(0.0, step_s - train_s - publish_s), "training": train_s, "weight_sync": publish_s},
            details={"mode": None, "step_s": step_s, "staleness_mean": steps[-1].get("staleness_mean")},
        )
