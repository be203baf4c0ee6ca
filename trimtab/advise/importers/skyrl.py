"""Reads the log of SkyRL's console logger, which prints `Step N:` and then a dict of the step's metrics."""

import re

from trimtab.advise.advice import Hints, Report
from trimtab.advise.fields import Values, seat_share, total
from trimtab.advise.learning import Curves
from trimtab.advise.numbered_dicts import NumberedDicts
from trimtab.advise.timings import Step

STEP = "timing/step"
UPDATE = "timing/train_critic_and_policy"
TRAINING = ("timing/fwd_logprobs_values_reward", "timing/compute_advantages_and_returns", UPDATE)
BUFFER_WAIT = "timing/wait_for_generation_buffer"
WAITING = ("timing/generate", BUFFER_WAIT)
SYNC = "timing/sync_weights"
SAVING = ("timing/save_checkpoints", "timing/save_hf_model")
STALENESS = "async/staleness_mean"
LENGTHS = ("generate/avg_num_tokens", "generate/max_num_tokens")

SPLIT = ("the policy's GPUs in trainer.placement: {trainers}", "the inference engines' GPUs: {samplers}")
SETTINGS = {
    "go_asynchronous": ("run the fully asynchronous trainer, with trainer.placement.colocate_all=false", *SPLIT),
    "move_gpus": SPLIT,
    "overlap": ("with the fully asynchronous trainer, raise trainer.fully_async.max_staleness_steps",),
    "faster_sampling": ("raise the inference engines' max_num_seqs and gpu_memory_utilization",),
    "faster_training": ("raise trainer.micro_train_batch_size_per_gpu",),
    "faster_checkpoint": ("raise trainer.ckpt_interval",),
}


class Reader(NumberedDicts):
    formats = "SkyRL's console log"
    name = "SkyRL"
    lead = re.compile(r".*Step\s*(\d{1,12}):")  # the prefix of the dict's own line comes after it
    needed = (STEP, UPDATE)
    markers = (UPDATE, "reward/avg_raw_reward")
    kept = (*TRAINING, *WAITING, SYNC, *SAVING, STALENESS, *LENGTHS)
    settings = SETTINGS
    untimed = "What the reward and the environment cost: SkyRL counts them in the wait for samples."

    def __init__(self) -> None:
        super().__init__()
        self.curves = Curves(
            rewards="reward/avg_raw_reward", entropy="policy/policy_entropy", held_out_reward="eval/all/avg_score"
        )

    def report(self, hints: Hints) -> Report | None:
        rows = self.whole_rows()
        return self.diagnosed([_step(row) for row in rows], any(BUFFER_WAIT in row for row in rows), hints)


def _step(row: Values) -> Step:
    return Step(
        sampling=total(row, *WAITING) or 0.0,
        training=total(row, *TRAINING) or 0.0,
        weight_sync=row.get(SYNC),
        logged_s=row[STEP],
        staleness=row.get(STALENESS) if BUFFER_WAIT in row else 0.0,
        seat_share=seat_share(row, *LENGTHS),
        checkpoint=total(row, *SAVING),
    )
