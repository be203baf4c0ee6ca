"""A live run from start-up to the saved model, leg after leg, on a cluster that is already up."""

import asyncio
import contextlib
import gc
import signal
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from statistics import fmean
from typing import IO, Any

from trimtab import __version__
from trimtab.checkpoints.store import Checkpoints, Damaged
from trimtab.cluster.faults import Faults, TrainerLost
from trimtab.cluster.rendezvous import Rendezvous
from trimtab.cluster.slot_pool import Slots
from trimtab.errors import RunError
from trimtab.live.attempt import Leg
from trimtab.live.final_model import evaluate_last, save_model
from trimtab.live.run import Run
from trimtab.live.scoring import Scoring
from trimtab.preflight.checks import Checked
from trimtab.rewards.pool import RewardPool
from trimtab.run_folder import RunFolder, read_records
from trimtab.steering.control_loop import Listener
from trimtab.steering.policy_file import PolicyFile
from trimtab.worker.messages import Setup

OBJECTS_BETWEEN_COLLECTIONS = 500_000
"""At Python's 700, walking the rollouts in flight takes a quarter of a large run's driver."""


class Driver:
    def __init__(
        self,
        checked: Checked,
        weights: str,
        folder: RunFolder,
        listeners: list[Listener],
        say: Callable[[str], None],
        wall_s: Callable[[], float],
        reward_log: IO[bytes],
    ) -> None:
        job, cluster, reward = checked.job, checked.job.cluster, checked.job.reward
        checkpoints, rendezvous = Checkpoints(folder.path, job.train.keep_checkpoints, say), Rendezvous(folder.path)
        faults, latest = Faults(folder, cluster.max_recoveries, say), checkpoints.latest()
        token, logs = Path(rendezvous.next_file("shared")), folder.path / "logs"
        setup = Setup(__version__, logs, token, job.model.name, weights, cluster.cpu_share, cluster.hang_timeout_s)
        self._run = Run(
            checked=checked,
            policy=checked.policy,
            folder=folder,
            listeners=listeners,
            say=say,
            policy_file=PolicyFile(folder.path / "policy.toml", checked.limits, say),
            slots=Slots(checked, setup, faults, latest.progress.slots_started if latest else 0, say),
            scoring=Scoring(
                checked, RewardPool(reward.function, reward.workers or 1, reward.timeout_s, reward_log), say
            ),
            faults=faults,
            checkpoints=checkpoints,
            rendezvous=rendezvous,
            micro_batch_tokens=job.train.micro_batch_tokens,
            wall_s=wall_s,
        )
        self._leg: Leg | None = None
        self._interrupted = False

    async def run(self) -> str:
        """Returns the run's status."""
        run, self._main = self._run, asyncio.current_task()
        gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, self._interrupt)
        try:
            await asyncio.gather(run.scoring.pool.start(), run.slots.muster())
            while not await self._run_leg():
                await run.slots.muster()
            if run.scoring.gave_up:
                raise run.scoring.gave_up
        except asyncio.CancelledError:
            pass
        finally:
            await run.scoring.pool.stop()
            with contextlib.suppress(RunError):
                run.faults.settle(recovered=False)
            run.rendezvous.remove()
        return "interrupted" if self._interrupted else "finished"

    def figures(self) -> dict[str, Any]:
        run, leg = self._run, self._leg
        checkpoints, model = run.checkpoints.paths(), run.folder.path / "model"
        figures: dict[str, Any] = {
            "faults": run.faults.count,
            "policy_edited": run.policy_file.edited,
            "prompts_too_long": len(run.checked.train.prompts.too_long),
            "gpus_per_slot": run.checked.job.cluster.gpus_per_slot,
            "weight_sync": "broadcast" if run.broadcasts else "object_store",
            "broadcasts": run.broadcasts,
            "micro_batch_tokens": run.micro_batch_tokens,
            "checkpoint": str(checkpoints[-1]) if checkpoints else None,
            "model": str(model) if model.exists() else None,
        }
        if leg is None:
            return figures
        scheduler, rewards = leg.coordinator.scheduler, leg.goal.rewards()
        if rewards.last:
            figures |= {"reward_first": fmean(rewards.first), "reward_last": fmean(rewards.last)}
        if scores := [each for each in read_records(run.folder.path / "evals.jsonl") if each["prompts"]]:
            final = scores[-1]["reward_mean"] if scores[-1]["step"] == scheduler.version else None
            first = scores[0]["reward_mean"] if scores[0]["step"] == 0 else None
            figures |= {"eval_reward_first": first, "eval_reward_last": final}
        return figures | {
            "steps": scheduler.version,
            "role_moves": leg.coordinator.roles.moves,
            "groups": scheduler.ledger.counts(),
            "prompts_failed": leg.groups.order.given_up,
            "bubble_ratio": leg.pilot.bubble_ratio,
            "limits": asdict(leg.coordinator.limits),
        }

    async def _run_leg(self) -> bool:
        """Returns whether the run is over."""
        run = self._run
        checkpoint = run.checkpoints.latest()
        self._leg = leg = Leg(run, checkpoint)
        try:
            await leg.restore()
            run.faults.settle()
            if checkpoint or run.slots.leg > 1:
                run.say(f"Going on from step {leg.coordinator.scheduler.version}, on {len(run.slots.active)} slots.")
            await leg.train()
            if not (leg.goal.reached or self._interrupted or run.scoring.gave_up):
                return False  # the cluster has shrunk, and the leg has checkpointed
            await leg.within_deadline("saving the model", save_model(run, leg.fleet.trainers))
        except Damaged as damage:
            assert checkpoint
            run.checkpoints.set_aside(checkpoint.path, str(damage))
            return False
        except TrainerLost as loss:
            run.faults.found(str(loss))
            return self._interrupted
        finally:
            await leg.close()
        if run.checked.held_out and leg.goal.reached and not self._interrupted:
            scheduler = leg.coordinator.scheduler
            manifest, seats = leg.fleet.trainers.manifest, scheduler.knobs.concurrency
            await evaluate_last(run, manifest, scheduler.version, leg.goal.time_s, seats)
        return True

    def _interrupt(self) -> None:
        if not self._interrupted and self._leg and self._leg.stop():
            self._run.say("Stopping after this step, to write a checkpoint. Interrupt again to stop at once.")
        elif self._main:
            self._main.cancel()
        self._interrupted = True
