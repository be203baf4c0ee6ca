"""One leg of a run: from the start or a checkpoint, until the run ends, the trainer is lost or the cluster shrinks."""

import time
from collections.abc import Coroutine
from dataclasses import replace
from pathlib import Path
from typing import Any

from ray.exceptions import RayTaskError

from trimtab.checkpoints.progress import Progress, at_the_start
from trimtab.checkpoints.store import Checkpoint, Damaged
from trimtab.cluster.faults import TrainerLost
from trimtab.cluster.sampler_client import refill_s
from trimtab.inputs.prompt_order import PromptOrder
from trimtab.job import DEFAULT_STEPS
from trimtab.live.evaluation import Evaluation
from trimtab.live.group_store import Groups
from trimtab.live.run import Run
from trimtab.live.stop_rule import LiveGoal
from trimtab.live.tasks import Tasks
from trimtab.live.workers import Fleet
from trimtab.scheduling.coordinator import Coordinator
from trimtab.scheduling.ledger import Ledger
from trimtab.scheduling.scheduler import Scheduler
from trimtab.steering.control_loop import ControlLoop

WATCH_INTERVAL_S = 0.05
SLOW_STEP_S, SLOW_STEP_FACTOR = 120.0, 10.0
"""A step that takes longer than both, the second in last steps, is said to be stalled."""


class Leg:
    """It is made once the slots are mustered, and must be closed."""

    def __init__(self, run: Run, checkpoint: Checkpoint | None) -> None:
        self._run, self._job, self._checkpoint = run, run.checked.job, checkpoint
        self._start = start = checkpoint.progress if checkpoint else at_the_start(run.checked)
        job, slots = self._job, run.slots.active
        capacity = min(slot.kv_capacity_tokens for slot in slots)
        run.policy_file.limits = limits = replace(run.checked.limits, slots=len(slots), kv_capacity_tokens=capacity)
        scheduler = self._scheduler = Scheduler(start.knobs_for(limits), job.rollout.group_size, job.train.max_groups)
        scheduler.version, scheduler.ledger = start.step, Ledger(start.closed)
        self.goal = LiveGoal(job.train, scheduler.ledger.closed["trained"], start.rewards)
        self.goal.check(start.step, start.time_s)
        self.pilot = ControlLoop(
            run.policy, start.controller, job.train.learning_rate, self.goal, run.listeners, run.policy_file.revise
        )
        self.pilot.seat_s, self.pilot.taken_seat_s = start.seat_s
        order = PromptOrder(run.checked.train, job.train.seed, job.data.shuffle, start.position)
        self.groups, self.tasks = Groups(order, job.rollout.group_size, job.rollout.max_tokens), Tasks()
        held_out = run.checked.held_out
        self._evaluation = Evaluation(held_out, job, run.scoring, self._evaluated) if held_out else None
        self.fleet = Fleet(run, self.tasks, self.groups, self.goal, self._evaluation, self._between_steps)
        self.coordinator = Coordinator(scheduler, limits, self.fleet, self.pilot, refill_s(len(slots)))
        self.coordinator.roles.moves = start.role_moves
        self._saved_step, self._saved_at = start.step, time.monotonic()
        self._running = False

    async def restore(self) -> None:
        await self.within_deadline("starting", self._restore())
        self._run.folder.rewind(self._start.records)
        self._run.faults.reached(self._start.step, self._start.time_s)

    async def train(self) -> None:
        """The work happens in the fleet's tasks. This only watches for the end, a failure or a stall."""
        if self.goal.reached:
            return
        if self._evaluation and self._start.evaluating:
            self._evaluation.begin(self._start.step, self._start.time_s)
        self._tell_rewards()
        self.fleet.start(self.coordinator, self._start.time_s)
        self._running = True
        version, since, patience_s = self._start.step, time.monotonic(), SLOW_STEP_S
        while not self.coordinator.finished:
            await self.tasks.wait(self.tasks.failure, WATCH_INTERVAL_S)
            waited_s = time.monotonic() - since
            if self.fleet.sampling.shrunk:
                self.stop()
            if self._scheduler.version != version:
                version, since = self._scheduler.version, time.monotonic()
                patience_s = max(SLOW_STEP_S, SLOW_STEP_FACTOR * waited_s)
            elif waited_s > self._job.cluster.timeout_s:
                raise self._timed_out(f"step {version + 1}, waiting for {self.coordinator.waiting_for()},")
            elif waited_s > patience_s:
                self._run.say(f"Step {version + 1} has waited {waited_s:.0f} s, for {self.coordinator.waiting_for()}.")
                patience_s *= 2
        await self.within_deadline("writing a checkpoint", self._save())

    def stop(self) -> bool:
        """After the step that is under way. Returns whether there was anything to stop."""
        if self._running:
            self.coordinator.stop(self.fleet.now())
        return self._running

    async def within_deadline(self, doing: str, work: Coroutine[Any, Any, None]) -> None:
        if not await self.tasks.wait(self.tasks.spawn(doing, work), self._job.cluster.timeout_s):
            raise self._timed_out(doing)

    async def close(self) -> None:
        self._running = False
        await self.tasks.cancel_all()
        run = self._run
        run.policy, run.micro_batch_tokens = self.pilot.policy, self.fleet.trainers.micro_batch_tokens
        run.broadcasts += self.fleet.sync.broadcasts

    def progress(self) -> Progress:
        return Progress(
            identity=self._start.identity,
            knobs=self.pilot.decided or self._scheduler.knobs,
            slots=self.coordinator.limits.slots,
            controller=self.pilot.state,
            step=self._scheduler.version,
            time_s=self.goal.time_s,
            wall_s=self._run.wall_s(),
            role_moves=self.coordinator.roles.moves,
            closed=dict(self._scheduler.ledger.closed),
            position=self.groups.position(),
            rewards=self.goal.rewards(),
            seat_s=(self.pilot.seat_s, self.pilot.taken_seat_s),
            slots_started=self._run.slots.serial,
            evaluating=bool(self._evaluation and not self._evaluation.idle.is_set()),
            records=self._run.folder.mark(),
        )

    async def _restore(self) -> None:
        trainers = self.fleet.trainers
        await trainers.form(self._scheduler.knobs.trainers)
        if self._checkpoint:
            try:
                checksum, *_ = await trainers.all("load_checkpoint", str(self._checkpoint.path))
            except RayTaskError as error:
                raise Damaged(str(error.cause)) if isinstance(error.cause, ValueError) else error from None
            if checksum != self._checkpoint.checksum:
                raise Damaged("its tensors aren't those that were written")
        await trainers.publish()

    async def _between_steps(self) -> None:
        step, train = self._scheduler.version, self._job.train
        self._run.faults.reached(step, self.goal.time_s)
        self._tell_rewards()
        self._evaluate_if_due()
        by_steps = train.checkpoint_every_steps and step % train.checkpoint_every_steps == 0
        if by_steps or time.monotonic() - self._saved_at >= train.checkpoint_every_s:
            await self._save()

    def _tell_rewards(self) -> None:
        """A TRL reward may follow a schedule, so it needs a last step even where the run ends by another measure."""
        step, share = self._scheduler.version, self.goal.share
        last = round(step / share) if step and share else self._job.train.steps or DEFAULT_STEPS
        self._run.scoring.pool.set_progress(step, last, self.groups.order.epochs)

    def _evaluate_if_due(self) -> None:
        """Not at the last step, whose weights the samplers never get."""
        step = self._scheduler.version
        if self._evaluation and step % self._job.eval.every_steps == 0 and not self.coordinator.stopping:
            self._evaluation.begin(step, self.goal.time_s)

    async def _save(self) -> None:
        if self._job.train.keep_checkpoints and self._scheduler.version > self._saved_step:
            await self._run.checkpoints.write(self.progress, self._save_tensors)
            self._saved_step, self._saved_at = self._scheduler.version, time.monotonic()

    async def _save_tensors(self, folder: Path) -> int:
        try:
            checksums: list[int] = await self.fleet.trainers.all("save_checkpoint", str(folder))
        except RayTaskError as error:
            raise error.cause if isinstance(error.cause, OSError) else error from None
        return checksums[0]

    def _evaluated(self, record: dict[str, Any]) -> None:
        self._run.folder.append("evals", record)
        self.goal.notes["eval_reward_mean"] = record["reward_mean"]

    def _timed_out(self, doing: str) -> TrainerLost:
        return TrainerLost(f"{doing} took longer than cluster.timeout_s ({self._job.cluster.timeout_s:g} s)")
