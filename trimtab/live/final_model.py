"""Saves the trained model when a run ends, and scores it on the held-out set."""

import shutil
from pathlib import Path
from typing import Any

from trimtab.cluster.faults import TrainerLost, cause_of
from trimtab.cluster.sampler_client import SamplerClient
from trimtab.cluster.trainer_client import TrainerClient
from trimtab.errors import RunError
from trimtab.live.evaluation import Evaluation
from trimtab.live.tasks import Tasks
from trimtab.worker.messages import Report
from trimtab.worker.sampler_host import SamplerHost


async def save_model(trainer: TrainerClient, tokenizer: Any, run_folder: Path, merge_lora: bool) -> None:
    for name in ("model", "merged") if merge_lora else ("model",):
        folder, draft = run_folder / name, run_folder / f"{name}.part"
        shutil.rmtree(draft, ignore_errors=True)
        try:
            await trainer.save_model(draft, merge_lora=name == "merged")
            tokenizer.save_pretrained(draft)
        except OSError as error:
            shutil.rmtree(draft, ignore_errors=True)
            raise RunError(f"can't write {folder}: {error}; make room, and finish with --resume") from error
        _swap_in(draft, folder)


async def evaluate_model(
    evaluation: Evaluation, tasks: Tasks, samplers: list[SamplerClient], seats: int, timeout_s: float
) -> None:
    """Give every seat of these samplers to an evaluation that has begun, and wait for its score."""

    async def serve(sampler: SamplerClient) -> None:
        def take_report(report: Report) -> None:
            evaluation.take_report(sampler.number, report)
            evaluation.fill_seats(sampler, seats)

        sampler.order(SamplerHost.set_concurrency, seats)
        evaluation.fill_seats(sampler, seats)
        raise TrainerLost(f"{sampler.slot.name} was lost: {cause_of(await sampler.serve(take_report))}")

    try:
        for sampler in samplers:
            tasks.spawn("evaluating", serve(sampler))
        if not await tasks.wait(tasks.spawn("evaluating", evaluation.idle.wait()), timeout_s):
            raise TrainerLost.timed_out("it", timeout_s)
    finally:
        await tasks.cancel_all()


def _swap_in(draft: Path, folder: Path) -> None:
    """Rename the draft to `folder`. A resumed run finds there the model that it saved when it last stopped."""
    old = folder.with_suffix(".old")
    shutil.rmtree(old, ignore_errors=True)
    if folder.exists():
        folder.rename(old)
    draft.rename(folder)
    shutil.rmtree(old, ignore_errors=True)
