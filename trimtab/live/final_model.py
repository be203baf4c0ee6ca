"""What a run leaves behind once training has stopped: the model, and its last held-out score."""

import asyncio
import shutil
from functools import partial
from pathlib import Path
from typing import Any

from ray.exceptions import RayTaskError

from trimtab.cluster.faults import TrainerLost, cause_of
from trimtab.cluster.sampler_client import Link
from trimtab.cluster.trainer_client import TrainerGroup
from trimtab.errors import RunError
from trimtab.live.evaluation import Evaluation
from trimtab.live.run import Run
from trimtab.live.tasks import Tasks
from trimtab.worker.messages import Report


async def save_model(run: Run, trainers: TrainerGroup) -> None:
    model = run.checked.job.model
    for name in ("model", "merged") if model.merge_lora else ("model",):
        folder, draft = run.folder.path / name, run.folder.path / f"{name}.part"
        shutil.rmtree(draft, ignore_errors=True)
        try:
            await trainers.all("save", draft, model.name, name == "merged")
            run.checked.model.tokenizer.save_pretrained(draft)
        except (RayTaskError, OSError) as error:
            cause = error.cause if isinstance(error, RayTaskError) else error
            if not isinstance(cause, OSError) and "I/O error" not in str(cause):  # as safetensors puts it
                raise
            shutil.rmtree(draft, ignore_errors=True)
            raise RunError(f"can't write {folder}: {cause}; make room, and finish with --resume") from error
        _swap_in(draft, folder)


async def evaluate_last(run: Run, manifest: Any, step: int, time_s: float, seats: int) -> None:
    """With every slot sampling. The model is safe by now, so a fault here only costs this score."""
    assert run.checked.held_out
    job, tasks = run.checked.job, Tasks()
    evaluation = Evaluation(run.checked.held_out, job, run.scoring, partial(run.folder.append, "evals"))
    evaluation.begin(step, time_s)

    async def serve(number: int, link: Link) -> None:
        def take(report: Report) -> None:
            for rollout in report.finished:
                evaluation.unseat(rollout.number)
                tasks.spawn("scoring the held-out set", evaluation.score(rollout))
            if rollouts := evaluation.take(number, seats):
                link.order("generate", rollouts)

        link.order("set_concurrency", seats)
        link.order("load_weights", manifest, step, None)
        take(Report())
        raise TrainerLost(f"{link.slot.name} was lost: {cause_of(await link.serve(take))}")

    await run.slots.reset()
    try:
        for number, slot in enumerate(run.slots.active):
            tasks.spawn("evaluating", serve(number, run.slots.link_to(slot)))
        if not await tasks.wait(asyncio.create_task(evaluation.idle.wait()), job.cluster.timeout_s):
            raise TrainerLost("it took longer than cluster.timeout_s")
    except TrainerLost as error:
        run.say(f"warning: the final model has no held-out score: {error}")
    finally:
        await tasks.cancel_all()


def _swap_in(draft: Path, folder: Path) -> None:
    """A resumed run replaces the model that it saved when it stopped."""
    old = folder.with_suffix(".old")
    shutil.rmtree(old, ignore_errors=True)
    if folder.exists():
        folder.rename(old)
    draft.rename(folder)
    shutil.rmtree(old, ignore_errors=True)
