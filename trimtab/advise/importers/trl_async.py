"""Reads the metrics of TRL's `AsyncGRPOTrainer`, from its console log or its `trainer_state.json`."""

from trimtab.advise.advice import Hints, Report
from trimtab.advise.diagnosis import diagnose
from trimtab.advise.fields import Values, total
from trimtab.advise.timings import Run, Step
from trimtab.advise.trl_history import TrlImporter

WAIT = "perf/rollout_wait_s"
BACKWARD = "perf/fwd_bwd_s"
OPTIMIZER = "perf/optimizer_s"
SYNC = "perf/weight_sync_s"
STEP = "perf/step_s"
SCORING = "rollout/score_s"
GROUPS = "batch/groups_per_step"
STALENESS = "sample/staleness_mean"
DROPPED = "sample/dropped_stale_count"
SATURATED = 0.9
"""Groups are scored one at a time, so the reward sets the pace when scoring takes this share of the time."""

SETTINGS = {
    "faster_sync": ("train a LoRA adapter, with vLLM started with --enable-lora, to send only the adapter",),
    "sync_less_often": ("double weight_sync_steps",),
    "overlap": ("raise max_staleness",),
    "keep_samples": ("raise max_staleness",),
    "move_gpus": ("accelerate launch --num_processes {trainers}", "the GPUs of the vLLM server: {samplers}"),
    "faster_sampling": ("raise max_concurrent_rollouts", "raise max_staleness"),
    "faster_training": ("raise token_budget", "where memory allows, gradient_checkpointing=False"),
    "faster_reward": ("make each of reward_funcs score its completions concurrently",),
}


class Reader(TrlImporter):
    formats = "the console log or trainer_state.json of TRL's AsyncGRPOTrainer"
    markers = (WAIT, BACKWARD)
    kept = (OPTIMIZER, SYNC, STEP, SCORING, GROUPS, STALENESS, DROPPED)

    def report(self, hints: Hints) -> Report | None:
        whole = {number: row for number, row in sorted(self.rows.items()) if WAIT in row and BACKWARD in row}
        stride = self.stride()
        steps = [_step(row, stride) for row in whole.values()]
        unknown = ["What tools and checkpoints cost: tools count in the wait for samples, and checkpoints in no phase."]
        run = Run("trl", steps, "asynchronous", SETTINGS, hints.trainers, hints.samplers, unknown, self.warnings(whole))
        return diagnose(run, hints)

    def shortfall(self) -> str | None:
        if not self.rows:
            return None
        return f"It has the metrics of TRL's AsyncGRPOTrainer, but no step has both {WAIT} and {BACKWARD}."


def _step(row: Values, stride: int) -> Step:
    waiting_s = row[WAIT]
    training_s = total(row, BACKWARD, OPTIMIZER) or 0.0
    step_s = row.get(STEP)
    sync_s = row.get(SYNC)
    if step_s and sync_s:  # the logged time is that of one sync, and the row may average steps that had none
        sync_s = min(sync_s, max(0.0, step_s - waiting_s - training_s))
    scoring_s = row.get(SCORING, 0.0) * row.get(GROUPS, 0.0)
    reward_s = waiting_s if step_s and scoring_s >= SATURATED * step_s else None
    return Step(
        sampling=waiting_s - (reward_s or 0.0),
        training=training_s,
        weight_sync=sync_s,
        logged_s=step_s,
        staleness=row.get(STALENESS),
        dropped=row.get(DROPPED, 0.0) / stride,
        reward=reward_s,
        reward_in_wait=reward_s,
    )
