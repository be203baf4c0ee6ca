"""Takes a live run from start-up to the saved model, in as many attempts as its faults require."""

import asyncio
import contextlib
import gc
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import IO, Any

from trimtab import __version__
from trimtab.cluster.faults import Damaged, Faults, TrainerLost
from trimtab.cluster.rendezvous import Rendezvous
from trimtab.cluster.runner_pool import RunnerPool
from trimtab.cluster.slot_pool import SlotPool
from trimtab.cluster.trainer_client import TooFewTrainers, TrainerClient
from trimtab.cluster.weight_sync import WeightSync
from trimtab.cluster.worker.messages import Setup
from trimtab.cluster.worker.node import as_on_this_node
from trimtab.cluster.worker_configs import most_threads
from trimtab.config.policy_file import PolicyFile
from trimtab.data.held_out import HeldOut
from trimtab.episodes.rewards.pool import RewardPool, reward_set_of
from trimtab.errors import InputError, RunError
from trimtab.live.attempt import Attempt
from trimtab.live.checkpoints.changes import Changes
from trimtab.live.checkpoints.progress import Progress, at_the_start
from trimtab.live.checkpoints.resume import Resume, check_may_start_again
from trimtab.live.checkpoints.rollbacks import Rollbacks
from trimtab.live.checkpoints.starting_point import StartingPoint
from trimtab.live.checkpoints.store import Checkpoint, CheckpointStore
from trimtab.live.evaluation import Evaluation, Losses, seats_for_waiting
from trimtab.live.final_model import ModelKeeper, evaluate_model
from trimtab.live.prompts.order import Position
from trimtab.live.prompts.suspects import Suspects
from trimtab.live.rollout_log import RolloutLog
from trimtab.live.score_figures import score_figures
from trimtab.live.scoring import Scoring
from trimtab.live.stop_signals import stop_requests
from trimtab.live.tasks import Tasks
from trimtab.preflight.checks import CheckedJob
from trimtab.records.recorded_steps import iter_steps
from trimtab.records.run_folder import RunFolder
from trimtab.scheduling.control_loop import Listener

OBJECTS_BETWEEN_COLLECTIONS = 500_000
"""With Python's default of 700, the garbage collector takes a quarter of the driver's time in a large run."""


class Driver:
    """Owns what outlives an attempt, such as the slots and the reward processes. Ray must be up already."""

    def __init__(
        self,
        checked: CheckedJob,
        weights: str,
        folder: RunFolder,
        listeners: list[Listener],
        say: Callable[[str], None],
        wall_s: Callable[[], float],
        reward_log: IO[bytes],
        saves_model: bool = True,
        resume: Resume | None = None,
        only_evaluates: bool = False,
    ) -> None:
        job = checked.job
        cluster = checked.job.cluster
        reward = checked.job.reward
        self._checked = checked
        self._folder = folder
        self._listeners = listeners
        self._say = say
        self._wall_s = wall_s
        self._checkpoints = CheckpointStore(folder.path, job.train.keep_checkpoints, say)
        self._rendezvous = Rendezvous(folder.path)
        self._faults = Faults(folder, cluster.max_recoveries, say)
        shared = Path(self._rendezvous.next_file("shared"))
        logs = folder.path / "logs"
        timing = cluster.cpu_share, cluster.hang_timeout_s, most_threads(checked)
        setup = as_on_this_node(Setup(__version__, logs, shared, job.model.name, weights, *timing))
        resume = resume or Resume(None, Changes(checked))
        latest = resume.collapsed or resume.progress
        self.slots = SlotPool(checked, setup, self._faults, latest.slots_started if latest else 0, say)
        self._trainer = TrainerClient(self.slots, job, self._rendezvous, say, folder.path)
        self._on_runners = bool(job.environment or reward.on_workers)
        self._pool = (
            RunnerPool(checked, logs, self.slots, self._faults)
            if self._on_runners
            else RewardPool(reward_set_of(job), reward.workers or 1, reward.timeout_s, reward_log)
        )
        self._scoring = Scoring(self._pool, checked.train, job, say)
        self._models = ModelKeeper(job, self._trainer, checked.model.tokenizer, folder.path, self._checkpoints, say)
        self._policy_file = PolicyFile(folder.path / "policy.toml", checked.policy, checked.limits, say)
        position = latest.position if latest else Position()
        self._suspects = Suspects(position.left_out, say, position.losses)
        self._held_out_losses = Losses()
        self._rollouts = RolloutLog(folder, job.monitor.rollouts_mb)
        self._rollbacks = Rollbacks(folder, self._checkpoints)
        self._attempt: Attempt | None = None
        self._starting_point = StartingPoint(checked, resume, folder, self._checkpoints, self._rollbacks)
        self._interrupted = False
        self._saves_model = saves_model
        self._only_evaluates = only_evaluates

    async def run(self, warm: SlotPool | None = None) -> str:
        """Run to the end, and return the run's status. `warm` has the slots of an ended run of the same job."""
        self._main = asyncio.current_task()
        gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)
        with stop_requests(self.interrupt):
            if warm:
                await self.slots.take_over(warm)
            await self._run_attempts()
        if self._interrupted:
            return "interrupted"
        if self._saves_model and self._attempt and self._attempt.control.state.signals.health.collapse:
            raise RunError(self._explain_collapse(self._attempt))
        return "finished"

    async def _run_attempts(self) -> None:
        try:
            if self._on_runners and self._checked.job.cluster.address:  # runners go where the slots have landed
                await self.slots.fill()
                await self._pool.start()
            else:
                await asyncio.gather(self._pool.start(), self.slots.fill())
            if (to_step := self._starting_point.answer_last_alarm(self._say)) is not None:
                self._models.set_aside_later(to_step)
            if self._only_evaluates:
                return await self._evaluate_first_model()
            while not await self._run_attempt():
                await self.slots.fill()
            if self._scoring.gave_up:
                raise self._scoring.gave_up
        except asyncio.CancelledError:
            pass
        except InputError:
            if self._starting_point.earliest_step is None:  # the resume is refused
                self._checkpoints.put_back_damaged()
            raise
        finally:
            await self._pool.stop()
            with contextlib.suppress(RunError):
                self._faults.settle(recovered=False)
            self._rendezvous.remove()
            if unusable := self._checked.train.unusable:
                self._say(f"warning: {len(unusable)} rows were left out as unusable: {min(unusable.values())}")

    def figures(self) -> dict[str, Any]:
        """Return the run's figures for `summary.json`."""
        attempt = self._attempt
        checkpoints = self._checkpoints.paths()
        figures: dict[str, Any] = {
            "setting": self._checked.setting.model_dump(),
            **self._models.figures(),
            "base_fingerprint": self._checked.base_fingerprint,
            "faults": self._faults.count,
            "rollbacks": len(self._rollbacks),
            "policy_edited": self._policy_file.edited,
            "prompts_too_long": len(self._checked.train.too_long),
            "gpus_per_slot": self._checked.job.cluster.gpus_per_slot,
            "weight_sync": "broadcast" if self._trainer.broadcasts else "object_store",
            "broadcasts": self._trainer.broadcasts,
            "micro_batch_tokens": self._trainer.micro_batch_tokens,
            "checkpoint": str(checkpoints[-1]) if checkpoints else None,
        }
        if attempt is None:
            return figures
        scheduler = attempt.scheduler
        limits = attempt.coordinator.limits
        health = attempt.control.state.signals.health
        if health.collapse:
            good = self._checkpoints.last_good(health.healthy_step)
            figures["checkpoint"] = str(good.path) if good else None
        if attempt.stop_rule.ended_by:
            figures["ended_by"] = attempt.stop_rule.ended_by
        figures |= score_figures(self._folder.path, scheduler.version, attempt.stop_rule.rewards().last)
        steps = iter_steps(self._folder.path / "steps.jsonl", ["slot_s"])
        slot_s = sum(sum(step.slot_s.values()) for step in steps)
        return figures | {
            "steps": scheduler.version,
            "collapsed": bool(health.collapse),
            "alarm": health.alarm,
            "plateau": health.plateau,
            "gpu_hours": slot_s * self._checked.job.cluster.gpus_per_slot / 3600,
            "role_moves": attempt.coordinator.roles.moves,
            "groups": scheduler.ledger.counts(),
            "prompts_failed": attempt.prompts.given_up,
            "bubble_ratio": attempt.control.bubble_ratio,
            "limits": asdict(limits) | {"slots": limits.slots + self.slots.spare},
        }

    async def _run_attempt(self) -> bool:
        """Train from the latest checkpoint, and return whether the run is over."""
        checked = self._checked
        checkpoint = self._checkpoints.latest()
        start = self._starting_point.state_of(checkpoint)
        self._attempt = attempt = self._new_attempt(checkpoint, start)
        try:
            await attempt.restore()
            self._starting_point.restored(start.step)
            self._faults.settle()
            if checkpoint or self.slots.attempt > 1:
                self._say(f"Going on from step {start.step}, on {len(self.slots.active)} slots.")
            await attempt.train()
            if attempt.control.roll_back_to is not None:
                self._roll_back(attempt)
                return self._interrupted
            if self._saves_model and attempt.control.state.signals.health.collapse:
                await self._save_both_models(attempt)
                return True
            await self._save_final_model(attempt)
        except Damaged as damage:
            assert checkpoint
            self._checkpoints.set_aside(checkpoint.path, str(damage))
            if not self._checkpoints.latest():
                check_may_start_again(self._folder.path)
            return False
        except (TrainerLost, TooFewTrainers) as loss:
            self._faults.found(str(loss))
            return self._interrupted
        finally:
            await attempt.close()
        if attempt.stop_rule.reached and not checked.held_out:
            self._interrupted = False  # the request came during the last step, so nothing is left to resume
        if checked.held_out and attempt.stop_rule.reached and not self._interrupted:
            await self._evaluate_final_model(attempt, checked.held_out)
        self._models.keep_final_if_due()
        await self._check_final_score(attempt)
        return True

    def _new_attempt(self, checkpoint: Checkpoint | None, start: Progress) -> Attempt:
        return Attempt(
            checked=self._checked,
            checkpoint=checkpoint,
            start=start,
            checkpoints=self._checkpoints,
            slots=self.slots,
            trainer=self._trainer,
            weight_sync=WeightSync(self._trainer, self._checked.job.cluster, self._rendezvous, self._say),
            scoring=self._scoring,
            models=self._models,
            faults=self._faults,
            suspects=self._suspects,
            held_out_losses=self._held_out_losses,
            folder=self._folder,
            rollouts=self._rollouts,
            policy_file=self._policy_file,
            listeners=self._listeners,
            wall_s=self._wall_s,
            say=self._say,
            saves_model=self._saves_model,
        )

    async def _save_final_model(self, attempt: Attempt) -> None:
        keeps_none = attempt.stop_rule.reached and not self._checked.job.train.keep_checkpoints
        if keeps_none and self._checkpoints.leaves_no_room_for_a_model():
            self._checkpoints.remove_all()
        if self._saves_model:
            await attempt.within_timeout("saving the model", self._models.save_final(attempt.scheduler.version))
        if keeps_none:
            self._checkpoints.remove_all()

    async def _check_final_score(self, attempt: Attempt) -> None:
        """Training rewards come from older weights, so only the final model's own score shows a collapse in the last
        steps. After `--false-alarm`, the watchdog has no earlier score to fall from."""
        state = attempt.control.state
        health = state.signals.health
        if not health.held_out.samples or not (ruin := self._models.set_aside_if_ruined(health.extremes.lowest)):
            return
        step = attempt.scheduler.version
        health = replace(health, collapse=ruin.cause, collapse_step=step, healthy_step=ruin.good_step)
        attempt.control.state = replace(state, signals=replace(state.signals, health=health))
        if last := self._checkpoints.last_readable([self._checkpoints.path(step)]):
            self._checkpoints.amend(last.path, last.progress.with_health(health))
        await self._save_last_good_model(ruin.good_step)

    async def _save_both_models(self, collapsed: Attempt) -> None:
        """Save the collapsed weights, and then load the last good ones to save them as the run's model."""
        await collapsed.within_timeout("saving the model", self._models.save_collapsed(collapsed.scheduler.version))
        await collapsed.close()
        await self._save_last_good_model(collapsed.control.state.signals.health.healthy_step)

    async def _save_last_good_model(self, healthy_step: int) -> None:
        """Unless the run has its model, save the weights of a checkpoint up to this step, or else the start's."""
        while self._models.final_step is None:
            good = self._checkpoints.last_good(healthy_step)
            await self.slots.fill()
            attempt = self._new_attempt(good, good.progress if good else at_the_start(self._checked))
            try:
                await attempt.start_trainer()
                self._models.set_aside_later(attempt.start.step)
                await attempt.within_timeout("saving the model", self._models.save_final(attempt.start.step))
            except Damaged as damage:
                assert good
                self._checkpoints.set_aside(good.path, str(damage))
            except TrainerLost as loss:
                self._faults.found(str(loss))
            finally:
                await attempt.close()

    def _explain_collapse(self, attempt: Attempt) -> str:
        health = attempt.control.state.signals.health
        figures = self._models.figures()
        beside = f", and {Path(path).name}/ the collapsed ones" if (path := figures["collapsed_model"]) else ""
        return (
            f"training collapsed by step {health.collapse_step}: {health.collapse}. model/ has the last good weights, "
            f"from step {figures['model_step']}{beside}. --resume goes back to a good state, at a lower learning "
            "rate. If the model is sound, add --false-alarm to go on from where the run stopped"
        )

    def _roll_back(self, attempt: Attempt) -> None:
        control = attempt.control
        step = attempt.scheduler.version
        assert control.decision and control.decision.rate_change
        rate_scale = control.decision.rate_change.before
        to_step = self._rollbacks.go_back(step, attempt.stop_rule.time_s, control.state, rate_scale)
        self._faults.rolled_back(to_step)
        self._models.set_aside_later(to_step)

    async def _evaluate_first_model(self) -> None:
        """The samplers take their weights from the trainer, so that starts too."""
        assert self._checked.held_out
        attempt = self._new_attempt(None, at_the_start(self._checked))
        await attempt.start_trainer()
        await self._evaluate_final_model(attempt, self._checked.held_out)

    async def _evaluate_final_model(self, attempt: Attempt, held_out: HeldOut) -> None:
        """Have every slot sample the held-out set. The model is saved by now, so a fault costs only this score."""
        job = self._checked.job
        tasks = Tasks()
        step = attempt.scheduler.version
        seats = seats_for_waiting(job, attempt.scheduler.knobs.concurrency)
        done = partial(self._folder.append, "evals")
        evaluation = Evaluation(held_out, job, self._scoring, tasks, done, Losses(), self._rollouts)
        evaluation.begin(step, attempt.stop_rule.time_s)
        await self.slots.reset()
        samplers = [self.slots.client(slot) for slot in range(len(self.slots.active))]
        for sampler in samplers:
            attempt.weight_sync.load(sampler, step)
        if attempt.scheduler.in_lockstep:
            evaluation.deal(samplers)
        try:
            await evaluate_model(evaluation, tasks, samplers, seats, job.cluster.timeout_s)
        except TrainerLost as error:
            self._say(f"warning: the final model has no held-out score: {error}")
        self._rollouts.flush()

    def end_early(self) -> None:
        """End the training after the step that is under way, if there is one."""
        if self._attempt:
            self._attempt.stop()

    def interrupt(self) -> None:
        """Stop after the step that is under way, or at once if this is the second request."""
        if not self._interrupted and self._attempt and self._attempt.stop():
            self._say("Stopping after this step, to write a checkpoint. Interrupt again to stop at once.")
        elif self._main:
            self._main.cancel()
        self._interrupted = True
