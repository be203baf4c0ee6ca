"""Joins the controller to one verl trainer. A fault in here is printed, and the job goes on as it is set."""

import json
from collections.abc import Callable
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, Literal

from omegaconf import OmegaConf

from trimtab.config.settings import validated
from trimtab.control import Controller, Policy, load_policy
from trimtab.errors import InputError
from trimtab.integrations.own_loop.description import STALENESS_CEILING
from trimtab.integrations.verl import engine, internals
from trimtab.integrations.verl.hook import SECTION, contained, say
from trimtab.integrations.verl.job import Options, VerlJob
from trimtab.integrations.verl.levers import Levers
from trimtab.integrations.verl.probe import Probe
from trimtab.integrations.verl.signals import held_out_reward, step_signals
from trimtab.integrations.wrapping import ALARM_LEVELS, wrap
from trimtab.records.files import write_whole

STATE_FILE = "trimtab.json"
"""It is in each of verl's `global_step_N` folders."""
NAMES = {"batch_groups": "the batch", "max_staleness": "the staleness limit", "learning_rate": "the rate"}


class Steering:
    def __init__(self, trainer: Any) -> None:
        """Make this before the trainer's `init`, and call `start` after it. If this raises, the job is untouched."""
        if cause := internals.why_unknown(trainer):
            raise InputError(cause)
        self._trainer = trainer
        self._options = options = validated(Options, OmegaConf.to_container(trainer.config)[SECTION], "+trimtab")
        self._job = job = VerlJob(trainer.config, trainer.use_critic)
        causes = {"batch_groups": job.why_not_batch(), "learning_rate": job.why_not_rate()}
        if job.is_asynchronous:
            causes["max_staleness"] = job.why_not_limit()
        self._movable = {setting for setting, cause in causes.items() if not cause}
        self._moves = set() if options.advise_only else self._movable
        self._policy = self._fitted(load_policy(options.policy))
        self._new_controller(quiet=True)  # a policy that doesn't fit is refused here
        for setting, cause in causes.items():
            if cause:
                say(f"doesn't steer {NAMES[setting]}, because {cause}.")
        if "batch_groups" in self._moves:
            trainer.config.data.gen_batch_size = 1  # as in verl's asynchronous modes; the loader's size is then free
        self._controller: Controller | None = None
        self._probe: Probe | None = None
        self._rate_scale = 1.0
        self._halved_groups = 0
        self._measured: dict[str, float] = {}

    def start(self) -> None:
        trainer = self._trainer
        options = self._options
        with contained("steers nothing"):
            stored = self._stored()
            self._levers = Levers(trainer, self._job, stored.get("prompts_done"))
            self._run_folder = self._choose_run_folder(stored.get("run_folder"))
            self._attach()
            if stored.get("prompts_done", 0) not in (0, trainer.global_steps * self._job.batch_groups):
                if "batch_groups" in self._moves:
                    self._levers.set_batch(self._job.batch_groups)
                else:
                    say("changed this checkpoint's batch sizes, so verl now counts its steps and its schedule wrongly.")
            controller = self._new_controller(run_folder=self._run_folder, port=options.port, host=options.host)
            if stored.get("controller"):
                controller.load_state_dict(stored["controller"])
            controller.start()
            self._controller = controller
            self._obey(controller)
            steered = " and ".join(NAMES[setting] for setting in NAMES if setting in self._moves)
            say(f"{f'steers {steered}' if steered else 'only watches'}. Its records are in {self._run_folder}.")

    def _fitted(self, policy: Policy) -> Policy:
        """verl can't move a GPU while it runs, so the split is only recommended."""
        sections = policy.model_dump()
        sections["trainers"] = {"mode": "advise"}
        sections["start"]["trainers"] = None
        sections["script"] = [move | {"trainers": None} for move in sections["script"]]
        if "learning_rate" not in self._movable:
            sections["learning_rate"] = {}
            sections["start"]["rate_scale"] = None
            sections["learned"] = None
        return Policy.model_validate(sections)

    def _new_controller(self, **outputs: Any) -> Controller:
        job = self._job
        values = {"batch_groups": job.batch_groups, "max_staleness": job.max_staleness}
        knobs = {knob: value for knob, value in values.items() if knob in self._movable}
        fixed = {knob: value for knob, value in values.items() if knob not in knobs}
        highest_limit = max(job.max_staleness, STALENESS_CEILING)
        return Controller(
            self._policy,
            knobs=knobs | ({"trainers": job.trainers} if job.samplers else {}),
            fixed=fixed,
            bounds={"max_staleness": (1, highest_limit)} if "max_staleness" in knobs else None,
            group_size=job.group_size,
            batch_multiple=job.batch_multiple if "batch_groups" in knobs else 1,
            minibatches=job.minibatches,
            slots=job.trainers + job.samplers,
            learning_rate=job.actor.optim.lr,
            max_learning_rate=self._options.max_learning_rate,
            name=Path(job.config.actor_rollout_ref.model.path).name,
            advise_only=self._options.advise_only,
            **outputs,
        )

    def _attach(self) -> None:
        trainer = self._trainer
        wrap(trainer, "fit", self._fit)
        wrap(trainer, internals.COMPUTE_METRICS, self._compute_metrics)
        wrap(trainer, internals.SAVE_CHECKPOINT, self._save_checkpoint)
        if "batch_groups" in self._moves:
            wrap(trainer, internals.BALANCE_BATCH, self._balance_batch)
        if self._job.is_asynchronous and self._moves - {"learning_rate"}:
            wrap(trainer, internals.ADD_BATCH, self._add_batch)
        if "learning_rate" in self._moves:
            wrap(trainer, internals.UPDATE_ACTOR, self._update_actor)
            if self._policy.learning_rate.mode == "auto" and not self._job.has_stale_logprobs:
                self._probe = Probe(trainer, self._job)

    def _obey(self, controller: Controller) -> None:
        if "batch_groups" in self._moves:
            self._levers.set_batch(controller.knobs.batch_groups)
        if "max_staleness" in self._moves:
            self._levers.set_limit(controller.knobs.max_staleness)
        self._rate_scale = controller.learning_rate_scale

    def _fit(self, method: Callable[..., None], *arguments: Any) -> None:
        status: Literal["finished", "failed"] = "failed"
        try:
            method(*arguments)
            status = "finished"
        finally:
            if self._controller:
                with contained("wrote no summary"):
                    self._controller.close(status=status)

    def _add_batch(self, method: Callable[[], None]) -> None:
        prompts = None
        with contained("lets verl send this step's prompts"):
            prompts = self._levers.prompts_to_send()
        if prompts is None:
            method()
        elif prompts:
            getattr(self._trainer, internals.ADD_PROMPTS)(prompts)

    def _balance_batch(self, method: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        batch = method(*arguments, **named)
        self._halved_groups = 0
        if self._controller and not self._trainer.local_trigger_step:
            with contained("has no reading of this step's noise"):
                self._halved_groups = self._levers.order_in_halves(batch)
        return batch

    def _update_actor(self, method: Callable[..., Any], batch: Any, metrics: dict[str, Any]) -> Any:
        trainer = self._trainer
        probe = self._probe if self._controller else None
        rate = None
        with contained("leaves this update's rate as it was"):
            order = engine.Order(self._rate_scale, self._levers.schedule_step, self._halved_groups)
            self._measured["schedule_scale"], *_ = internals.on_engines(trainer, partial(engine.give, order))
            rate = self._job.actor.optim.lr * self._measured["schedule_scale"] * self._rate_scale
        if probe and not trainer.local_trigger_step:
            with contained("has no reading of this step's KL"):
                probe.before_updates(batch)
        batch = method(batch, metrics=metrics)
        if rate is not None:
            metrics["actor/lr"] = rate
        with contained("lacks a reading of this step"):
            if self._halved_groups:
                self._measured |= internals.on_engines(trainer, engine.take_noise)[0]
            if probe and trainer.local_trigger_step == trainer.parameter_sync_step - 1:
                probe.after_updates(batch)
                self._measured |= probe.take()
        return batch

    def _compute_metrics(
        self, method: Callable[..., None], batch: Any, metrics: Any, timers: Any, **named: Any
    ) -> None:
        method(batch, metrics, timers, **named)
        levers = self._levers
        levers.prompts_done += levers.batch_groups
        controller, self._controller = self._controller, None
        if controller:
            with contained("stops deciding, and leaves the settings as they are"):
                self._decide(controller, batch, metrics, timers)
                self._controller = controller
        if not self._controller and "batch_groups" in self._moves:
            levers.set_batch(levers.batch_groups)  # the epoch is still counted in prompts
        if "save_checkpoint" in timers:
            self._store(levers.prompts_done)

    def _decide(self, controller: Controller, batch: Any, metrics: dict[str, Any], timers: Any) -> None:
        measured, self._measured = self._measured, {}
        signals = step_signals(self._job, batch, metrics, timers) | measured
        metrics["trimtab/batch_groups"] = controller.knobs.batch_groups
        metrics["trimtab/max_staleness"] = controller.knobs.max_staleness
        metrics["trimtab/rate_scale"] = self._rate_scale
        decision = controller.step(**signals, held_out_reward=held_out_reward(metrics))
        metrics["trimtab/alarm"] = ALARM_LEVELS[decision.alarm]
        self._obey(controller)

    def _save_checkpoint(self, method: Callable[[], None]) -> None:
        """verl saves before it validates and sums up the step. So the state is stored now, and again after that."""
        self._store(self._levers.prompts_done + self._levers.batch_groups)
        method()

    def _store(self, prompts_done: int) -> None:
        with contained("has no state in this checkpoint"):
            state = self._controller and self._controller.state_dict()
            stored = {"prompts_done": prompts_done, "run_folder": str(self._run_folder), "controller": state}
            folder = self._checkpoint_folder()
            folder.mkdir(parents=True, exist_ok=True)
            write_whole(folder / STATE_FILE, json.dumps(stored).encode())

    def _stored(self) -> dict[str, Any]:
        settings = self._job.config.trainer
        given = settings.resume_mode == "resume_path"
        path = (Path(settings.resume_from_path) if given else self._checkpoint_folder()) / STATE_FILE
        return json.loads(path.read_text()) if self._trainer.global_steps and path.is_file() else {}

    def _checkpoint_folder(self) -> Path:
        return Path(self._job.config.trainer.default_local_dir, f"global_step_{self._trainer.global_steps}")

    def _choose_run_folder(self, earlier: str | None) -> Path:
        """A resume goes on in its folder. Any other start takes a new one, so that no records are overwritten."""
        wanted = Path(self._options.run_folder or Path(self._job.config.trainer.default_local_dir, SECTION)).resolve()
        numbered = (wanted.with_name(f"{wanted.name}-{number}") if number > 1 else wanted for number in count(1))
        return next(path for path in numbered if str(path) == earlier or not any(path.glob("*")))
