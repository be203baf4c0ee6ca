"""A callback that steers TRL's `GRPOTrainer` and `AsyncGRPOTrainer`."""

import inspect
import json
import warnings
from collections.abc import Callable
from dataclasses import asdict
from os import PathLike
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from accelerate.utils import broadcast_object_list
from torch.optim.lr_scheduler import LambdaLR
from transformers import Trainer, TrainerCallback

from trimtab.config.job import LOOPBACK
from trimtab.control import Controller, Decision, Policy, load_policy
from trimtab.errors import InputError
from trimtab.integrations import trl_internals
from trimtab.integrations.own_loop.description import STALENESS_CEILING
from trimtab.integrations.torch import GradientNoise
from trimtab.integrations.trl_loop import ElasticLoop, Position
from trimtab.integrations.trl_signals import AsyncGrpoSignals, GrpoSignals, StepSignals
from trimtab.integrations.wrapping import ALARM_LEVELS, wrap

__all__ = ["TrimtabCallback"]

STATE_KEY = "trimtab"
"""Where the controller's state is kept, among the `stateful_callbacks` of TRL's `trainer_state.json`."""
EVERY_STEP_UNTIL = 12
PROBE_EVERY_STEPS = 3
PROBE_FOR_THE_RECORD_STEPS = 10
NOISE_EVERY_PARTS = 20
NOISE_AGAIN_PARTS = 4


class Settings(NamedTuple):
    """What the main process decides, and every process applies."""

    accumulation: int
    rate_scale: float
    max_staleness: int


class TrimtabCallback(TrainerCallback):
    """Steers the learning rate and the batch size, and with `AsyncGRPOTrainer` the staleness limit too.

        GRPOTrainer(..., callbacks=[TrimtabCallback()])

    It warns of anything that it can't steer, and leaves that as you set it. The arguments are those of `Controller`.
    """

    def __init__(
        self,
        policy: str | PathLike[str] | Policy = "default",
        *,
        max_learning_rate: float | None = None,
        advise_only: bool = False,
        run_folder: str | PathLike[str] | None = None,
        port: int | None = None,
        host: str = LOOPBACK,
        quiet: bool = False,
    ) -> None:
        self.controller: Controller | None = None
        """While the trainer trains, this is the main process's controller."""
        self.decision: Decision | None = None
        """The main process's latest decision, with its `alarm`."""
        self._policy = policy if isinstance(policy, Policy) else load_policy(str(policy))
        self._options: dict[str, Any] = {
            "max_learning_rate": max_learning_rate,
            "run_folder": run_folder,
            "port": port,
            "host": host,
            "quiet": quiet,
        }
        self._advise_only = advise_only
        self._is_noisy = False
        self._trainer: Any = None
        self._signals: StepSignals | None = None
        self._loop: ElasticLoop | None = None
        self._position: dict[str, int] | None = None
        self._held_out: list[float] = []
        """The reward on each evaluation set, if the present weights have been scored."""

    def on_init_end(self, *_: Any, **__: Any) -> None:
        self._trainer = trainer = _calling_trainer()
        self._signals = None
        self._loop = None
        if not self._advise_only and not _why_not_at_all(trainer) and not _why_not_batch(trainer):
            self._loop = ElasticLoop(trainer, self._stored_position)

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._trainer = trainer = self._trainer or _calling_trainer()
        if cause := _why_not_at_all(trainer) or trl_internals.why_no_metrics(trainer):
            warnings.warn(f"Trimtab steers nothing, because {cause}.", stacklevel=1)
            return
        handler = trainer.callback_handler  # go last, so that a step's time includes the weight sync of TRL's callback
        handler.callbacks = [*(each for each in handler.callbacks if each is not self), self]
        if not self._signals:
            self._signals = (AsyncGrpoSignals if _is_async(trainer) else GrpoSignals)(trainer)
            wrap(trainer, trl_internals.SAVE_CHECKPOINT, self._save)
        signals = self._signals
        knobs, fixed, policy = self._what_can_move(signals)
        if "batch_groups" in knobs:
            shards = trl_internals.fsdp1_shards(trainer)
            signals.noise = GradientNoise(trainer.optimizer, max_grad_norm=trainer.args.max_grad_norm, shards=shards)
        self._held_out = self._stored().get("held_out", [])
        self._probes_often = policy.learning_rate.mode == "auto"
        self._needs_noise = "batch_groups" in knobs and policy.mode("batch_groups") == "auto"
        if trainer.accelerator.is_main_process:
            self._start_controller(policy, knobs, fixed, signals)
        self._apply()

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        """The scheduler never sees the scaled rate, so no checkpoint has the scale in its schedule."""
        if not self._signals:
            return
        trainer = self._trainer
        step = self._trainer.state.global_step
        groups = trainer.optimizer.param_groups
        scheduler = trainer.lr_scheduler
        self._scheduled = rates = [group["lr"] for group in groups]
        if self._loop:
            rates = [
                base * shape(self._loop.steps_done)
                for base, shape in zip(scheduler.base_lrs, scheduler.lr_lambdas, strict=True)
            ]
        self._schedule_scale = float(rates[0] / groups[0].get("initial_lr", trainer.args.learning_rate))
        if not self._advise_only:
            scaled = [rate * self._settings.rate_scale for rate in rates]
            trl_internals.set_logged_rates(scheduler, scaled)
            for group, rate in zip(groups, scaled, strict=True):
                group["lr"] = rate
        due = step % self._steps_between_probes(step) == 0
        self._signals.before_update(due and self._schedule_scale > 0)

    def on_optimizer_step(self, *_: Any, **__: Any) -> None:
        if self._signals:
            for group, rate in zip(self._trainer.optimizer.param_groups, self._scheduled, strict=True):
                group["lr"] = rate
            self._signals.after_update()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if not self._signals:
            return
        signals = self._signals.take()
        if "noise_signal" in signals:
            self._is_noisy = signals["noise_variance"] > signals["noise_signal"] * 2 * signals["groups"]
        if self.controller:
            if self._held_out:
                signals |= {"held_out_reward": fmean(self._held_out), "held_out_step": self.controller.steps}
            self.decision = self.controller.step(**signals, schedule_scale=self._schedule_scale)
            trl_internals.log_metric(self._trainer, "trimtab/alarm", ALARM_LEVELS[self.decision.alarm])
        self._held_out = []
        self._apply()

    def on_log(self, *_: Any, **named: Any) -> None:
        """TRL evaluates after a step has ended, so the score goes to the controller with the next."""
        reward = (named.get("logs") or {}).get("eval_reward")
        if reward is not None:
            self._held_out.append(reward)

    def on_train_end(self, *_: Any, **__: Any) -> None:
        if self.controller:
            self.controller.close(fmean(self._held_out) if self._held_out else None)

    def _steps_between_probes(self, step: int) -> int:
        if not self._probes_often:
            return PROBE_FOR_THE_RECORD_STEPS
        return 1 if step < EVERY_STEP_UNTIL else PROBE_EVERY_STEPS

    def _save(self, method: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        if self.controller:
            stored = {
                "controller": self.controller.state_dict(),
                "position": self._position,
                "held_out": self._held_out,
            }
            self._trainer.state.stateful_callbacks[STATE_KEY] = json.dumps(stored)
        return method(*arguments, **named)

    def _what_can_move(self, signals: StepSignals) -> tuple[dict[str, int], dict[str, int], Policy]:
        trainer = self._trainer
        policy = self._policy
        accumulation = self._loop.first_accumulation if self._loop else trainer.args.gradient_accumulation_steps
        values = {"batch_groups": max(1, accumulation * signals.part_groups // signals.part_size)}
        late = None if self._loop or self._advise_only else "the callback wasn't given to the trainer's constructor"
        causes = {"batch_groups": _why_not_batch(trainer) or late}
        if _is_async(trainer):
            values["max_staleness"] = trainer.args.max_staleness
            causes["max_staleness"] = _why_not_limit(trainer)
        if policy.learning_rate.mode == "auto" and _is_async(trainer):
            causes["the learning rate, beyond scaling it for the batch"] = "AsyncGRPOTrainer gives no reading of the KL"
            policy = policy.changed({f"learning_rate.{key}": value for key, value in Policy().learning_rate})
        notes = [f"doesn't steer {setting}, because {cause}" for setting, cause in causes.items() if cause]
        if self._advise_only and accumulation == signals.part_size and not causes["batch_groups"]:
            notes.append("can't measure the noise in one generation; set steps_per_generation below the accumulation")
        if self._stored_position() and not self._loop:
            notes.append("changed this checkpoint's batch sizes, so now TRL resumes at another place in the data")
        if trainer.accelerator.is_main_process:
            for note in notes:
                warnings.warn(f"Trimtab {note}.", stacklevel=1)
        knobs = {knob: value for knob, value in values.items() if not causes[knob]}
        return knobs, {knob: value for knob, value in values.items() if causes[knob]}, policy

    def _start_controller(
        self, policy: Policy, knobs: dict[str, int], fixed: dict[str, int], signals: StepSignals
    ) -> None:
        args = self._trainer.args
        limit = knobs.get("max_staleness")
        if self.controller:  # the last call of `train` raised
            self.controller.close()
        self.controller = Controller(
            policy,
            knobs=knobs,
            fixed=fixed,
            bounds={"max_staleness": (1, max(limit, STALENESS_CEILING))} if limit else None,
            group_size=args.num_generations,
            batch_multiple=signals.part_groups if "batch_groups" in knobs else 1,
            learning_rate=float(self._trainer.optimizer.param_groups[0].get("initial_lr", args.learning_rate)),
            name=Path(self._trainer.model.config.name_or_path).name or "your model",
            advise_only=self._advise_only,
            **self._options,
        )
        if stored := self._stored():
            self.controller.load_state_dict(stored["controller"])
        self.controller.start()

    def _apply(self) -> None:
        assert self._signals
        trainer = self._trainer
        signals = self._signals
        decided = None
        if controller := self.controller:
            accumulation = controller.knobs.batch_groups * signals.part_size // signals.part_groups
            decided = Settings(accumulation, controller.learning_rate_scale, controller.knobs.max_staleness)
        self._settings = settings = Settings(*broadcast_object_list([decided and tuple(decided)])[0])
        if self._loop:
            doubles = self._needs_noise and settings.accumulation == signals.part_size and self._noise_is_due()
            self._loop.set_accumulation(2 * settings.accumulation if doubles else settings.accumulation)
            self._position = asdict(self._loop.position)
        if _is_async(trainer) and not self._advise_only:
            trl_internals.set_max_staleness(trainer, settings.max_staleness)

    def _noise_is_due(self) -> bool:
        """A batch of one part has no halves, so now and then a step takes two. That costs little if noise dominates."""
        assert self._loop and self._signals
        parts = self._loop.position.in_epoch // self._signals.part_size
        interval = NOISE_AGAIN_PARTS if self._is_noisy else NOISE_EVERY_PARTS
        return (parts - NOISE_AGAIN_PARTS) % interval == 0

    def _stored_position(self) -> Position | None:
        position = self._stored().get("position")
        return Position(**position) if position else None

    def _stored(self) -> dict[str, Any]:
        return dict(json.loads(self._trainer.state.stateful_callbacks.get(STATE_KEY, "{}")))


def _calling_trainer() -> Any:
    """`transformers` doesn't tell a callback its trainer, but it is always the trainer that calls."""
    frame = inspect.currentframe()
    while frame and not isinstance(frame.f_locals.get("self"), Trainer):
        frame = frame.f_back
    if frame is None:
        raise InputError("TrimtabCallback works only as a callback of a TRL trainer")
    return frame.f_locals["self"]


def _is_async(trainer: Any) -> bool:
    return _is_a(trainer, "AsyncGRPOTrainer")


def _is_a(trainer: Any, class_name: str) -> bool:
    return any(kind.__name__ == class_name for kind in type(trainer).__mro__)


def _why_not_at_all(trainer: Any) -> str | None:
    if not (_is_async(trainer) or _is_a(trainer, "GRPOTrainer")):
        return f"{type(trainer).__name__} is neither a GRPOTrainer nor an AsyncGRPOTrainer"
    if cause := trl_internals.why_unknown_trainer(trainer, _is_async(trainer)):
        return cause
    return "DeepSpeed takes the optimizer's steps by itself" if trainer.is_deepspeed_enabled else None


def _why_not_batch(trainer: Any) -> str | None:
    args = trainer.args
    scheduler = trainer.lr_scheduler
    if cause := trl_internals.why_unknown_loop(trainer):
        return cause
    will_be_lambda = scheduler is None and args.lr_scheduler_type not in ("reduce_lr_on_plateau", "greedy")
    if not (will_be_lambda or isinstance(scheduler, LambdaLR)):
        return "this kind of learning-rate scheduler can't follow a changing batch"
    if not _is_async(trainer) and (
        args.num_iterations > 1 or args.gradient_accumulation_steps % args.steps_per_generation
    ):
        return (
            "a generation serves several steps; it needs num_iterations = 1, "
            "and gradient_accumulation_steps as a multiple of steps_per_generation"
        )
    return None


def _why_not_limit(trainer: Any) -> str | None:
    if cause := trl_internals.why_no_staleness_limit(trainer):
        return cause
    if trl_internals.syncs_lora_adapters(trainer):
        return "the vLLM server keeps a fixed number of LoRA adapters, which was chosen for this limit"
    if trainer.args.weight_sync_steps != 1 or trainer.args.max_staleness < 1:
        return "that needs weight_sync_steps = 1, and a max_staleness of 1 or more"
    return None
