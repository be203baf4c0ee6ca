"""Reads prime-rl's `metrics.jsonl`, which has several rows a step, from the trainer and from the orchestrator."""

import re

from trimtab.advise.advice import Hints, Report
from trimtab.advise.coverage import unread_lines, unread_steps
from trimtab.advise.diagnosis import diagnose
from trimtab.advise.fields import Values, amounts, json_object, picked, total
from trimtab.advise.importers import Importer
from trimtab.advise.timings import Run, Step

TRAINER_KEYS = ("time/wait_for_batch", "time/forward_backward", "time/load_data", "time/broadcast_weights")
ORCHESTRATOR_KEYS = ("time/wait_for_policy", "off_policy/mean", "off_policy/dropped")
SHARED_KEYS = ("time/step", "time/save_ckpt")
"""Keys that both the trainer and the orchestrator write. A row's other keys show which of the two wrote it."""
NEEDED = ("time/wait_for_batch", "time/forward_backward")
CONSOLE = re.compile(r"\bStep \d+ \| (?:Time: )?[\d.hms ]+\| (?:Reward|Loss)\b")

SETTINGS = {
    "faster_sync": ('weight_broadcast.type = "nccl" or "nixl", not "filesystem" (which LoRA needs)',),
    "sync_less_often": ("double orchestrator.batch_size, which also halves the updates for the same samples",),
    "faster_checkpoint": ("raise ckpt.interval",),
    "keep_samples": ("raise orchestrator.max_off_policy_steps",),
    "move_gpus": (
        "deployment.num_train_gpus: {trainers}",
        "deployment.num_infer_gpus: {samplers}",
        "on several nodes, deployment.num_train_nodes and deployment.num_infer_nodes",
    ),
    "faster_sampling": ("raise orchestrator.concurrency.max_inflight", "raise inference.vllm.gpu_memory_utilization"),
    "faster_training": (
        'where memory allows, trainer.model.ac.mode = "selective" (for its custom model implementations)',
        'where memory allows, trainer.model.ac_offloading = "None"',
    ),
}
ON_POLICY_SETTINGS = {"overlap": ("orchestrator.max_off_policy_steps: 1 or more",)}
"""Advice for an on-policy run only. Once a run is off policy, no setting lets the orchestrator run further ahead."""


class Reader(Importer):
    formats = "prime-rl's metrics.jsonl, with the trainer's rows"

    def __init__(self) -> None:
        super().__init__()
        self._trainer: dict[int, Values] = {}
        self._orchestrator: dict[int, Values] = {}
        self._repeated: set[int] = set()
        self._damaged = 0
        self._is_console_log = False

    def feed(self, line: str) -> None:
        if '"time/' in line or '"off_policy/' in line:
            row = amounts(json_object(line))
            if not row:
                self._damaged += 1
            elif "step" in row:
                self.add_row(int(row["step"]), row)
        elif "Step " in line and CONSOLE.search(line):
            self._is_console_log = True

    def add_row(self, number: int, row: Values) -> None:
        number = int(row.get("step", number))
        earlier = self._trainer.get(number, {})
        if any(earlier[key] != row[key] for key in NEEDED if key in earlier and key in row):
            self._repeated.add(number)
        shared = picked(row, *SHARED_KEYS)
        if trainer := picked(row, *TRAINER_KEYS):
            self._trainer.setdefault(number, {}).update(trainer | shared)
            shared = {}  # an exported row may merge both writers, and the shared keys then count as the trainer's
        if orchestrator := picked(row, *ORCHESTRATOR_KEYS):
            self._orchestrator.setdefault(number, {}).update(orchestrator | shared)

    def report(self, hints: Hints) -> Report | None:
        whole = {number: row for number, row in sorted(self._trainer.items()) if row.keys() >= set(NEEDED)}
        steps = [_step(row, self._orchestrator.get(number, {})) for number, row in whole.items()]
        settings = SETTINGS if any(step.staleness for step in steps) else SETTINGS | ON_POLICY_SETTINGS
        warnings = unread_steps(whole, self._trainer, self._repeated) + unread_lines(self._damaged)
        run = Run("prime-rl", steps, "asynchronous", settings, hints.trainers, hints.samplers, warnings=warnings)
        return diagnose(run, hints)

    def shortfall(self) -> str | None:
        if self._trainer or self._orchestrator or self._damaged:
            return f"It has prime-rl's metrics, but no step has the trainer's {' and '.join(NEEDED)}."
        if self._is_console_log:
            return (
                "It is prime-rl's console log, which doesn't divide a step into phases. Give the metrics.jsonl in the "
                "run's output directory, which monitors.file writes."
            )
        return None


def _step(trainer: Values, orchestrator: Values) -> Step:
    """The orchestrator's wait for weights stands for the samplers' idle time. Rollouts in flight make it too high."""
    idle_s = orchestrator.get("time/wait_for_policy")
    step_s = orchestrator.get("time/step")
    return Step(
        sampling=trainer["time/wait_for_batch"],
        training=total(trainer, "time/load_data", "time/forward_backward") or 0.0,
        weight_sync=trainer.get("time/broadcast_weights"),
        logged_s=trainer.get("time/step"),
        sampler_idle_share=min(1.0, idle_s / step_s) if idle_s is not None and step_s else None,
        staleness=orchestrator.get("off_policy/mean"),
        dropped=orchestrator.get("off_policy/dropped"),
        checkpoint=trainer.get("time/save_ckpt"),
    )
