"""Reads prime-rl's `metrics.jsonl`, which has several rows a step, from the trainer and from the orchestrator."""

from trimtab.advise.advice import Hints, Report
from trimtab.advise.diagnosis import diagnose
from trimtab.advise.fields import amounts, json_object, total
from trimtab.advise.timings import Run, Step

TRAINER_KEYS = ("time/wait_for_batch", "time/forward_backward", "time/load_data", "time/broadcast_weights")
ORCHESTRATOR_KEYS = ("time/wait_for_policy", "off_policy/mean", "off_policy/dropped")
SHARED_KEYS = ("time/step", "time/save_ckpt")
"""Keys that both the trainer and the orchestrator write. A row's other keys show which of the two wrote it."""

SETTINGS = {
    "faster_sync": ('weight_broadcast.type = "nccl" or "nixl", not "filesystem" (which LoRA needs)',),
    "sync_less_often": ("double orchestrator.batch_size, which also halves the updates for the same samples",),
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


class Reader:
    formats = "prime-rl's metrics.jsonl, with the trainer's rows"

    def __init__(self) -> None:
        self._trainer: dict[float, dict[str, float]] = {}
        self._orchestrator: dict[float, dict[str, float]] = {}

    def feed(self, line: str) -> None:
        if '"time/' not in line and '"off_policy/' not in line:
            return
        row = amounts(json_object(line))
        for rows, keys in ((self._trainer, TRAINER_KEYS), (self._orchestrator, ORCHESTRATOR_KEYS)):
            if "step" in row and not row.keys().isdisjoint(keys):
                rows.setdefault(row["step"], {}).update({key: row[key] for key in keys + SHARED_KEYS if key in row})
                return

    def report(self, hints: Hints) -> Report | None:
        steps = [
            _step(row, self._orchestrator.get(number, {}))
            for number, row in sorted(self._trainer.items())
            if "time/wait_for_batch" in row and "time/forward_backward" in row
        ]
        settings = SETTINGS if any(step.staleness for step in steps) else SETTINGS | ON_POLICY_SETTINGS
        return diagnose(Run("prime-rl", steps, "asynchronous", settings, hints.trainers, hints.samplers), hints)


def _step(trainer: dict[str, float], orchestrator: dict[str, float]) -> Step:
    idle_s, step_s = orchestrator.get("time/wait_for_policy"), orchestrator.get("time/step")
    return Step(
        sampling=trainer["time/wait_for_batch"],
        training=total(trainer, "time/load_data", "time/forward_backward", "time/save_ckpt") or 0.0,
        weight_sync=trainer.get("time/broadcast_weights"),
        logged_s=trainer.get("time/step"),
        sampler_idle_share=min(1.0, idle_s / step_s) if idle_s is not None and step_s else None,
        staleness=orchestrator.get("off_policy/mean"),
        dropped=orchestrator.get("off_policy/dropped"),
    )
