"""Reads OpenRLHF's console log, which prints `Global step N: {...}` for each step."""

import re

from trimtab.advise.advice import Hints, Report
from trimtab.advise.fields import Values, total
from trimtab.advise.learning import Curves
from trimtab.advise.numbered_dicts import NumberedDicts
from trimtab.advise.timings import Step

GENERATION = "timing/generation"
TRAINING = ("timing/make_experience", "timing/ppo_train")
SYNC = "timing/broadcast"
TOTAL = "timing/step_total"
OVERLAP_SHARE = 0.98
"""The synchronous trainer logs the sum of its timers as a step's time, and the asynchronous one the wall time."""

SPLIT = ("the actor's GPUs: {trainers}", "the vLLM engines' GPUs: {samplers}")
SETTINGS = {
    "go_asynchronous": ("turn on asynchronous training, without colocating all models", *SPLIT),
    "move_gpus": SPLIT,
    "faster_sampling": ("raise the vLLM engines' GPU memory utilization",),
    "faster_training": ("turn on sample packing and dynamic batches",),
    "faster_sync": ("sync the vLLM engines over NCCL",),
}


class Reader(NumberedDicts):
    formats = "OpenRLHF's console log"
    name = "OpenRLHF"
    lead = re.compile(r"Global step\s*(\d{1,12}):\s*$")
    needed = (GENERATION, *TRAINING, TOTAL)
    markers = (GENERATION, "policy_loss")
    kept = (SYNC,)
    settings = SETTINGS
    untimed = "What the reward costs: OpenRLHF counts it in generation or in make_experience."

    def __init__(self) -> None:
        super().__init__()
        self.curves = Curves(rewards="rollout/reward_mean", entropy="entropy_loss", grad_norm="actor_grad_norm")

    def report(self, hints: Hints) -> Report | None:
        rows = self.whole_rows()
        timed_s = sum(total(row, GENERATION, *TRAINING, SYNC) or 0.0 for row in rows)
        overlapped = sum(row[TOTAL] for row in rows) < OVERLAP_SHARE * timed_s
        return self.diagnosed([_step(row, overlapped) for row in rows], overlapped, hints)


def _step(row: Values, overlapped: bool) -> Step:
    training_s = total(row, *TRAINING) or 0.0
    return Step(
        sampling=max(0.0, row[TOTAL] - training_s - row.get(SYNC, 0.0)),
        training=training_s,
        weight_sync=row.get(SYNC),
        logged_s=row[TOTAL],
        staleness=None if overlapped else 0.0,
        batch_s=row[GENERATION] if overlapped else None,
    )
