"""Saves the final model and those of the steps that are kept, and scores the final one on the held-out set."""

import asyncio
import contextlib
import os
import shutil
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path
from typing import Any

from trimtab.cluster.faults import TrainerLost, cause_of
from trimtab.cluster.sampler_client import SamplerClient
from trimtab.cluster.trainer_client import TrainerClient
from trimtab.cluster.worker.messages import Report
from trimtab.cluster.worker.sampler_role import SamplerRole
from trimtab.config.job import Job
from trimtab.errors import RunError
from trimtab.live.checkpoints.kept_models import KeptModels, Ruin
from trimtab.live.checkpoints.own_files import (
    name_aside,
    new_draft,
    rename_aside,
    retire_model,
    step_of_model,
    sweep,
    write_manifest,
)
from trimtab.live.checkpoints.store import CheckpointStore
from trimtab.live.evaluation import Evaluation
from trimtab.live.tasks import Tasks


class ModelKeeper:
    def __init__(
        self,
        job: Job,
        trainer: TrainerClient,
        tokenizer: Any,
        run_folder: Path,
        checkpoints: CheckpointStore,
        say: Callable[[str], None],
    ) -> None:
        self._job = job
        self._trainer = trainer
        self._tokenizer = tokenizer
        self._run_folder = run_folder
        self._kept = KeptModels(run_folder)
        self._checkpoints = checkpoints
        self._say = say
        self.final_step: int | None = None
        """The step that `model/` is from, if this process wrote it."""
        self._collapsed: Path | None = None
        self._resumed_step = 0
        self.keeping: asyncio.Task[None] | None = None
        """The task that writes the latest kept model, beside the training."""

    async def save_final(self, step: int) -> None:
        if (step_of_model(self._run_folder / "model") or 0) > step:
            self.set_aside_later(step)
        for name in ("model", "merged") if self._job.model.merge_lora else ("model",):
            try:
                await self._save(self._run_folder / name, step, merge_lora=name == "merged")
            except OSError as error:
                raise RunError(
                    f"can't write {self._run_folder / name}: {error}; make room, and finish with --resume"
                ) from error
        self.final_step = step

    async def save_collapsed(self, step: int) -> None:
        folder = name_aside(self._run_folder / "model", "collapsed")
        try:
            await self._save(folder, step, merge_lora=False)
            self._collapsed = folder
        except OSError as error:
            self._say(f"warning: the collapsed model could not be kept: {error}")

    def set_aside_later(self, step: int) -> None:
        """The run has gone back to this step. A model that an earlier stop saved may be all that is left of more."""
        model = self._run_folder / "model"
        saved = step_of_model(model)
        if model.exists() and (saved is None or saved > step):
            self._say(f"warning: the earlier model/ is kept as {rename_aside(model, 'before-rollback').name}/")

    async def keep_if_due(self, step: int, tasks: Tasks) -> None:
        """The trainer must be free, and still at this step. It is free again before the files are written.

        A resume scores its first step anew if the earlier run ended there, whether or not the interval divides it.
        """
        evaluated = self._job.eval.given and (step % self._job.eval.every_steps == 0 or step == self._resumed_step)
        if not self._kept.is_due(step, self._job.train, evaluated):
            return
        await self.finish_keeping()
        if not self._kept.is_due(step, self._job.train, evaluated):  # the one before may have been better
            return

        async def finish_and_prune() -> None:
            with self._forgiving_the_disk(step):
                await finish()
                self._prune()

        with self._forgiving_the_disk(step):
            finish = await self._begin(self._kept.path(step), step, merge_lora=False, may_linger=True)
            self.keeping = tasks.spawn("keeping a model", finish_and_prune())

    async def finish_keeping(self) -> None:
        if self.keeping:
            await asyncio.wait([self.keeping])

    def keep_final_if_due(self) -> None:
        """A resume would replace `model/`, so its files are also linked into `models/`."""
        if (step := self.final_step) is not None and self._kept.is_due(step, self._job.train, self._job.eval.given):
            try:
                self._kept.link(self._run_folder / "model", step, self._job.train)
            except OSError as error:
                self._say(f"warning: the model of step {step} is only in model/: {error}")
        self._prune()

    def set_aside_if_ruined(self, lowest_reward: float) -> Ruin | None:
        """If the final model's score shows a ruin, put a good kept model in its place, or else leave none."""
        if self.final_step is None or not (ruin := self._kept.ruin(self.final_step, lowest_reward)):
            return None
        model = self._run_folder / "model"
        try:
            self._collapsed = rename_aside(model, "collapsed")
            if (merged := self._run_folder / "merged").exists():
                rename_aside(merged, "collapsed")
            if ruin.kept_step:
                self._kept.copy(ruin.kept_step, model)
        except OSError as error:
            raise RunError(f"{ruin.cause}, and {model} can't be replaced: {error}; use trimtab export") from error
        self.final_step = ruin.kept_step
        return ruin

    def undo_after(self, step: int) -> None:
        self._kept.undo_after(step)
        self._resumed_step = step

    def figures(self) -> dict[str, Any]:
        steps = self._kept.steps()
        best = self._kept.best(steps)
        model = self._run_folder / "model"
        return {
            "model": str(model) if model.exists() else None,
            "model_step": step_of_model(model),
            "collapsed_model": self._collapsed and str(self._collapsed),
            "best_step": None if best and self._kept.ruin(best) else best,
            "kept_steps": steps,
        }

    def _prune(self) -> None:
        self._kept.prune(self._checkpoints.steps())

    @contextlib.contextmanager
    def _forgiving_the_disk(self, step: int) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._say(f"warning: the model of step {step} could not be kept: {error}")

    async def _save(self, folder: Path, step: int, merge_lora: bool) -> None:
        finish = await self._begin(folder, step, merge_lora, may_linger=False)
        await finish()

    async def _begin(
        self, folder: Path, step: int, merge_lora: bool, may_linger: bool
    ) -> Callable[[], Awaitable[None]]:
        """A resumed run finds in `folder` the model that it saved when it last stopped."""
        sweep(folder.parent)
        draft = new_draft(folder.parent)
        with _removing_on_error(draft):
            folder.parent.mkdir(exist_ok=True)
            written = await self._trainer.save_model(draft, merge_lora, may_linger)

        async def finish() -> None:
            with _removing_on_error(draft):
                await written()
                self._tokenizer.save_pretrained(draft)
                write_manifest(draft, step)
            if folder.parent != self._run_folder:
                self._kept.mark(draft, step, self._job.train)
            if os.path.lexists(folder) and (aside := retire_model(folder)):
                self._say(f"warning: what Trimtab didn't write in {folder.name}/ is kept in {aside.name}/")
            draft.rename(folder)
            sweep(folder.parent)

        return finish


@contextlib.contextmanager
def _removing_on_error(draft: Path) -> Iterator[None]:
    try:
        yield
    except OSError:
        shutil.rmtree(draft, ignore_errors=True)
        raise


async def evaluate_model(
    evaluation: Evaluation, tasks: Tasks, samplers: list[SamplerClient], seats: int, timeout_s: float
) -> None:
    """Give every seat of these samplers to an evaluation that has begun, and wait for its score."""

    async def serve(sampler: SamplerClient) -> None:
        def take_report(report: Report) -> None:
            evaluation.take_report(sampler.number, report)
            evaluation.fill_seats(sampler, seats)

        sampler.order(SamplerRole.set_concurrency, seats)
        evaluation.fill_seats(sampler, seats)
        raise TrainerLost(f"{sampler.slot.name} was lost: {cause_of(await sampler.serve(take_report))}")

    evaluation.sampler_at = samplers.__getitem__
    try:
        for sampler in samplers:
            tasks.spawn("evaluating", serve(sampler))
        if not await tasks.wait(tasks.spawn("evaluating", evaluation.idle.wait()), timeout_s):
            raise TrainerLost.timed_out("it", timeout_s)
    finally:
        await tasks.cancel_all()
