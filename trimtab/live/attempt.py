"""One attempt at a run. It starts afresh or from a checkpoint, and lasts until the run ends or the trainer is lost.

A recovery, a rollback and a resume are each just a new attempt.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from trimtab.cluster.faults import Faults, TrainerLost
from trimtab.cluster.sampler_client import refill_s
from trimtab.cluster.slot_pool import SlotPool
from trimtab.cluster.trainer_client import TrainerClient
from trimtab.cluster.weight_sync import WeightSync
from trimtab.config.policy_file import PolicyFile
from trimtab.errors import RunError
from trimtab.live.checkpoints.progress import Progress
from trimtab.live.checkpoints.store import Checkpoint, CheckpointStore
from trimtab.live.checkpoints.writing import Checkpointing
from trimtab.live.evaluation import Evaluation, Losses
from trimtab.live.executor import LiveExecutor
from trimtab.live.final_model import ModelKeeper
from trimtab.live.group_store import GroupStore
from trimtab.live.live_control import LiveControlLoop
from trimtab.live.prompts.order import PromptOrder
from trimtab.live.prompts.suspects import Suspects
from trimtab.live.rollout_log import RolloutLog
from trimtab.live.scoring import Scoring
from trimtab.live.step_timeout import watch_steps
from trimtab.live.stop_rule import LiveStopRule
from trimtab.live.tasks import Tasks
from trimtab.live.training_loop import TrainingLoop
from trimtab.preflight.checks import CheckedJob
from trimtab.records.comparable_scores import comparable_evals
from trimtab.records.run_folder import RunFolder
from trimtab.scheduling.control_loop import Listener
from trimtab.scheduling.coordinator import Coordinator
from trimtab.scheduling.ledger import Ledger
from trimtab.scheduling.scheduler import Scheduler

CHECK_INTERVAL_S = 0.05


@dataclass(kw_only=True)
class Attempt:
    """Builds the run's state from a checkpoint, and turns it back into one. The slots must be up first."""

    checked: CheckedJob
    checkpoint: Checkpoint | None
    start: Progress
    """The checkpoint's state, or that of a new run, with what a rollback or a resume has changed in it."""
    checkpoints: CheckpointStore
    slots: SlotPool
    trainer: TrainerClient
    weight_sync: WeightSync
    scoring: Scoring
    models: ModelKeeper
    faults: Faults
    suspects: Suspects
    held_out_losses: Losses
    folder: RunFolder
    rollouts: RolloutLog
    policy_file: PolicyFile
    listeners: list[Listener]
    wall_s: Callable[[], float]
    say: Callable[[str], None]
    saves_model: bool

    def __post_init__(self) -> None:
        checked = self.checked
        job = self.checked.job
        slots = self.slots.active
        start = self.start
        capacity = min(slot.kv_capacity_tokens for slot in slots)
        fewest = max(checked.limits.min_trainers, min(self.trainer.fewest_slots, len(slots)))
        limits = replace(checked.limits, slots=len(slots), kv_capacity_tokens=capacity, min_trainers=fewest)
        self.policy_file.limits = limits
        self.scheduler = Scheduler(start.knobs_for(limits), job.rollout.group_size, checked.max_groups)
        self.scheduler.version = start.step
        self.scheduler.ledger = Ledger(start.closed)
        self.stop_rule = LiveStopRule(job, start, checked.max_groups)
        weights = [source.weight for source in job.data.mix or () if source.weight]
        self.prompts = PromptOrder(
            checked.train,
            job.train.seed,
            job.data.shuffle,
            start.position,
            self.suspects,
            weights,
            job.data.skip_equal_prompts,
        )
        self.control = LiveControlLoop(job, start, self.policy_file, self.stop_rule, self.listeners, self.saves_model)
        self._groups = GroupStore(job.rollout.group_size, job.rollout.max_tokens)
        self._tasks = Tasks()
        held_out = checked.held_out
        losses = self.held_out_losses
        self._evaluation = (
            Evaluation(held_out, job, self.scoring, self._tasks, self._evaluated, losses, self.rollouts)
            if held_out
            else None
        )
        self._executor = LiveExecutor(
            job=job,
            slots=self.slots,
            trainer=self.trainer,
            weight_sync=self.weight_sync,
            prompts=self.prompts,
            groups=self._groups,
            scoring=self.scoring,
            evaluation=self._evaluation,
            faults=self.faults,
            tasks=self._tasks,
        )
        self.coordinator = Coordinator(self.scheduler, limits, self._executor, self.control, refill_s(len(slots)))
        self._executor.coordinator = self.coordinator
        self.coordinator.roles.moves = start.role_moves
        begin = self._begin_checkpoint
        self._checkpointing = Checkpointing(
            checked, self.checkpoints, start.step, self.control, self._progress, begin, self._tasks, self.say
        )
        self._executor.finish_writing = self._checkpointing.finish_writing

    async def start_trainer(self) -> None:
        await self.within_timeout("starting", self.trainer.start(self.scheduler.knobs.trainers, self.checkpoint))

    async def restore(self) -> None:
        """Start the trainer, and take the run folder's records back to the step that it starts from."""
        await self.start_trainer()
        self.folder.rewind(self.start.records)
        self.rollouts.count_again()
        self.models.undo_after(self.start.step)
        self.faults.reached(self.start.step, self.start.time_s)

    async def train(self) -> None:
        """Run the training loop to its end and write a checkpoint. Raise as soon as any background task fails."""
        if self.stop_rule.reached or self.control.stopped_by_collapse:
            return
        for record in comparable_evals(self.folder.path)[-1:]:  # the checkpoint may be from before the watchdog saw it
            self.control.evaluated(record)
        if self.start.evaluating:
            self._executor.evaluate(self.start.step, self.start.time_s)
        loop = TrainingLoop(
            job=self.checked.job,
            executor=self._executor,
            trainer=self.trainer,
            weight_sync=self.weight_sync,
            prompts=self.prompts,
            rewards=self.scoring.pool,
            stop_rule=self.stop_rule,
            faults=self.faults,
            folder=self.folder,
            rollouts=self.rollouts,
            checkpoint_if_due=lambda: self._checkpointing.write_if_due(self.scheduler.version, self.stop_rule.reached),
            keep_model_if_due=lambda step: self.models.keep_if_due(step, self._tasks),
            say=self.say,
        )
        self._tasks.spawn("watching", watch_steps(self.coordinator, self.checked.job.cluster.timeout_s, self.say))
        training = self._tasks.spawn("training", loop.run(self.start.time_s))
        try:
            await self._tasks.wait(training)
        except Exception as error:
            if isinstance(error, TrainerLost):
                self.suspects.lost(self._executor.rows_in_step)
            await self._save_what_is_sound(training, error)
            raise
        await self.within_timeout("keeping a model", self.models.finish_keeping())
        writing = self._checkpointing.write(self.scheduler.version, self.stop_rule.reached)
        await self.within_timeout("writing a checkpoint", writing)

    def stop(self) -> bool:
        """Stop after the step that is under way. Return False if the attempt isn't training."""
        if self._executor.running:
            self.coordinator.stop(self._executor.now())
        return self._executor.running

    async def within_timeout(self, doing: str, work: Coroutine[Any, Any, None]) -> None:
        timeout_s = self.checked.job.cluster.timeout_s
        if not await self._tasks.wait(self._tasks.spawn(doing, work), timeout_s):
            raise TrainerLost.timed_out(doing, timeout_s)

    async def close(self) -> None:
        self._executor.running = False
        await self._tasks.cancel_all()
        with contextlib.suppress(RunError):  # what no checkpoint has flushed is lost with its step anyway
            self.rollouts.flush()

    async def _save_what_is_sound(self, training: asyncio.Task[None], error: Exception) -> None:
        """Write a checkpoint after a failure that has left the trainer healthy. A step under way may finish first."""
        cluster = self.checked.job.cluster
        roles = self.coordinator.roles
        lost = isinstance(error, TrainerLost)
        if not self._executor.running or (lost and (training.done() or self.trainer.version is None)):
            return
        try:
            self.coordinator.stop(self._executor.now())
            may_be_slow = self.coordinator.trainers_busy and not lost
            async with asyncio.timeout(cluster.timeout_s if may_be_slow else cluster.hang_timeout_s):
                while self.trainer.alive and not (training.done() and roles.free(roles.trainers)):
                    await asyncio.sleep(CHECK_INTERVAL_S)
            if self.trainer.alive and self.trainer.version == self.scheduler.version:
                await asyncio.wait_for(self._checkpointing.write(self.scheduler.version), cluster.timeout_s)
        except Exception as second:
            if not isinstance(error.__cause__, OSError):  # a full disk has been reported already
                self.say(f"warning: no checkpoint could be written after the failure: {second!r}")

    async def _begin_checkpoint(self, folder: Path) -> Callable[[], Awaitable[int]]:
        """A checkpoint is complete only after the models of earlier steps are, as a resume wouldn't write those."""
        keeping = self.models.keeping
        written = await self.trainer.begin_checkpoint(folder)

        async def checksum() -> int:
            result = await written()
            if keeping:
                await asyncio.wait([keeping])
            return result

        return checksum

    def _progress(self) -> Progress:
        """This is right only while the trainer's state is at the scheduler's version."""
        self.rollouts.flush()
        return replace(
            self.start,
            knobs=self.control.decided or self.scheduler.knobs,
            slots=min(self.slots.most or self.coordinator.limits.slots, self.coordinator.limits.slots),
            controller=self.control.state,
            step=self.scheduler.version,
            time_s=self.stop_rule.time_s,
            wall_s=self.wall_s(),
            role_moves=self.coordinator.roles.moves,
            closed=dict(self.scheduler.ledger.closed),
            position=self.prompts.position([*self._executor.rows_in_step, *(group.row for group in self._groups)]),
            rewards=self.stop_rule.rewards(),
            seat_s=(self.control.seat_s, self.control.taken_seat_s),
            slots_started=self.slots.serial,
            evaluating=self._owes_evaluation(),
            records=self.folder.mark(),
        )

    def _owes_evaluation(self) -> bool:
        """A resume takes back the records after its checkpoint, which include those of the run's last evaluation."""
        if not (evaluation := self._evaluation):
            return False
        step = self.scheduler.version
        due = self.stop_rule.reached or step % self.checked.job.eval.every_steps == 0
        return not evaluation.idle.is_set() or (due and evaluation.step != step)

    def _evaluated(self, record: dict[str, Any]) -> None:
        self.folder.append("evals", record)
        self.stop_rule.evaluated(record)
        self.control.evaluated(record)
        self._executor.set_concurrency(self.scheduler.knobs.concurrency)
        self.coordinator.free_weights(self._executor.now() if self._executor.running else None)
