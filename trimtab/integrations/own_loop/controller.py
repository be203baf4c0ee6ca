"""The public `Controller`. It gives a user's loop the control loop, the records and the metrics of our own runs."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from os import PathLike
from pathlib import Path
from statistics import fmean
from typing import Any, Literal, Self

from cattrs import BaseValidationError, transform_error

from controller.adaptation import adapted
from controller.decision import Decision
from controller.knobs import Knobs
from controller.observation import Observation
from controller.policy import Policy
from controller.state import State, initial_state
from trimtab.config.job import LOOPBACK, Monitor
from trimtab.config.policy_file import check_policy, load_policy
from trimtab.config.rate_checks import check_resumed_rate
from trimtab.config.settings import validated
from trimtab.config.user_code.logic import load_logic
from trimtab.errors import InputError
from trimtab.integrations.own_loop.description import Loop, LoopFile
from trimtab.integrations.own_loop.readings import NEEDS, Readings
from trimtab.monitoring import server  # noqa: F401, as it imports `controller`, which is ours only during this import
from trimtab.monitoring.monitors import Monitors
from trimtab.monitoring.terminal import Terminal
from trimtab.records.controller_state import converter, migrated, to_stored
from trimtab.records.run_folder import RunFolder, choose_folder
from trimtab.records.step_record import StepRecord
from trimtab.scheduling.control_loop import ControlLoop, Listener

NEW_ADVICE_SHARE = 0.3
"""Advice is printed again once it has moved by this share."""


@dataclass
class Progress:
    """All that `state_dict` keeps."""

    controller: State
    knobs: Knobs
    step: int = 0
    time_s: float = 0.0
    last_given: dict[str, int] = field(default_factory=dict)
    """The last step at which the loop gave each signal."""
    told: list[str] = field(default_factory=list)
    records: dict[str, int] = field(default_factory=dict)
    learning_rate: float | None = None
    """The loop's rate, which the controller's scale multiplies."""


class Endless:
    """The stop rule of a loop that ends by itself."""

    reached = False
    schedule_scale = 1.0
    share: float | None = None
    _observation: Observation

    def account(self, observation: Observation) -> None:
        self._observation = observation

    def add_to(self, record: StepRecord) -> None:
        observation = self._observation
        record.grad_norm = observation.trainer.grad_norm
        if observation.batch.rewards:
            record.reward_mean = fmean(observation.batch.rewards)
        if evaluation := _evaluation(observation):
            record.eval_reward_mean = evaluation["reward_mean"]
            record.eval = {"step": evaluation["step"], "reward": evaluation["reward_mean"]}


class Controller:
    """Steers a training loop of your own. Use `knobs` and `learning_rate_scale` for each step, and then call `step`."""

    def __init__(
        self,
        policy: str | PathLike[str] | Policy = "default",
        *,
        knobs: Mapping[str, int],
        group_size: int = 1,
        fixed: Mapping[str, int] | None = None,
        bounds: Mapping[str, tuple[int, int]] | None = None,
        batch_multiple: int = 1,
        minibatches: int = 1,
        slots: int | None = None,
        learning_rate: float = 1.0,
        max_learning_rate: float | None = None,
        name: str = "your loop",
        advise_only: bool = False,
        run_folder: str | PathLike[str] | None = None,
        port: int | None = None,
        host: str = LOOPBACK,
        quiet: bool = False,
    ) -> None:
        """
        Args:
            policy: A shipped policy's name, a file, or a `Policy`.
            knobs: The starting value of each knob that your loop can move. A group is all the rollouts of one prompt.
            group_size: The rollouts in a group.
            fixed: The value of each knob that your loop has, but can't move.
            bounds: The lowest and the highest value of some knobs.
            batch_multiple: The batch size stays a multiple of this.
            minibatches: The optimizer updates that a step divides its batch among. Measure the noise in one of them.
            slots: The GPUs of both roles together, if `trainers` is given.
            learning_rate: Your rate for the starting batch size. The records and `trimtab tune` use it.
            max_learning_rate: The rate that no policy may exceed.
            name: The model's name. A tuned policy applies only under the name that it was learned on.
            advise_only: Change nothing, and only say what would be changed.
            run_folder: Where to write the records that `trimtab report` and `trimtab tune` read.
            port: Serve Prometheus metrics on this port of `host`.
            quiet: Don't print changes and warnings to standard error.
        """
        given = {
            "knobs": dict(knobs),
            "fixed": dict(fixed or {}),
            "group_size": group_size,
            "slots": slots,
            "bounds": {knob: list(ends) for knob, ends in (bounds or {}).items()},
            "batch_multiple": batch_multiple,
            "minibatches": minibatches,
            "learning_rate": learning_rate,
            "max_learning_rate": max_learning_rate,
            "name": name,
            "advise_only": advise_only,
        }
        self._loop = loop = validated(Loop, _plain(given), "Controller")
        self._terminal = Terminal(every_step=False)
        self._quiet = quiet
        self._rule = Endless()
        if not isinstance(policy, Policy):
            policy = load_policy(str(policy))
        policy, notes = adapted(policy, loop.setting, loop.limits)
        self._policy = policy = loop.fitted(policy)
        check_policy(policy, loop.limits)
        for note in notes:
            self._say(f"warning: {note}")
        start = loop.start if advise_only else policy.starting_knobs(loop.start, loop.limits)
        state = initial_state(policy, loop.start.batch_groups, start, warm=not advise_only)
        if policy.learning_rate.value and loop.learning_rate == 1:
            raise InputError("the policy has a learning_rate.value, so give Controller your loop's learning_rate")
        state = state.limited_to(loop.max_rate_scale).pinned_by(policy, loop.learning_rate, at_once=True)
        self._progress = Progress(replace(state, learning_rate_scale=1.0) if advise_only else state, start)
        self._monitors = Monitors(validated(Monitor, {"port": port, "host": host}, "Controller"), self._say)
        self._path = Path(run_folder) if run_folder else None
        self._advised: dict[str, float] = {}
        self._folder: RunFolder | None = None
        self._control: ControlLoop | None = None

    @property
    def knobs(self) -> Knobs:
        """The knobs for the next step. Read them before the first too, since a policy may have its own start."""
        return self._progress.knobs

    @property
    def learning_rate_scale(self) -> float:
        """The multiple of your learning rate for the next step."""
        return self._progress.controller.learning_rate_scale

    @property
    def steps(self) -> int:
        """The steps that have been reported."""
        return self._progress.step

    def start(self) -> None:
        """Open the run folder and the port, after any `load_state_dict`. Otherwise the first `step` does it."""
        self._control = self._control or self._started()

    def step(self, **signals: Any) -> Decision:
        """Report a step that ran with `knobs` and `learning_rate_scale`, and get the decision for the next.

        Pass whichever signals you have, such as `step_s`, `rewards`, `entropy`, `grad_norm` and `held_out_reward`.
        Each may be left out of any step. The decision's `alarm` is None, "warning" or "collapse".
        """
        readings = Readings.of(signals, self._loop.group_size)
        progress = self._progress
        step = progress.step + 1
        last_given = progress.last_given | dict.fromkeys(readings.given(), step)
        observation = readings.observation(
            self._loop, step, progress.time_s, progress.knobs, self._lacking(step, last_given)
        )
        control = self._control or self._started()
        self._rule.schedule_scale = 1.0 if readings.schedule_scale is None else max(readings.schedule_scale, 1e-9)
        control.after_step(observation)
        assert control.decision
        if self._folder and (evaluation := _evaluation(observation)):
            self._folder.append("evals", evaluation)
        progress.controller = control.state
        progress.knobs = control.decision.after
        progress.last_given = last_given
        progress.step = step
        progress.time_s = observation.time_s
        self._tell(control.decision, observation)
        return control.decision

    def state_dict(self) -> dict[str, Any]:
        """Everything that the controller has learnt, in a form that `json.dumps` takes."""
        records = self._folder.mark() if self._folder else {}
        return to_stored(replace(self._progress, records=records, learning_rate=self._loop.learning_rate))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a `state_dict`. The run folder's later records are set aside, as those steps are taken again."""
        try:
            progress = converter.structure(migrated(dict(state), "that state_dict"), Progress)
        except (BaseValidationError, KeyError, TypeError, ValueError) as error:
            causes = "; ".join(transform_error(error)) if isinstance(error, BaseValidationError) else repr(error)
            raise InputError(f"that is not the state_dict of a Controller of this release: {causes}") from None
        loop = self._loop
        moved = () if self._loop.advise_only else self._loop.knobs
        if not loop.advise_only:
            scale = progress.controller.found_rate_scale
            check_resumed_rate("learning_rate", progress.learning_rate, loop.learning_rate, scale)
        progress.knobs = loop.limits.made_workable(
            loop.start.changed({knob: progress.knobs.get(knob) for knob in moved})
        )
        progress.controller = progress.controller.limited_to(loop.max_rate_scale)
        if loop.advise_only:
            progress.controller = replace(progress.controller, learning_rate_scale=1.0)
        self._progress = progress
        self._control = None

    def close(
        self, held_out_reward: float | None = None, *, status: Literal["finished", "failed"] = "finished"
    ) -> None:
        """Write the run folder's summary, and stop serving metrics. It records a score of the final weights, if any."""
        reward = Readings.of({"held_out_reward": held_out_reward}, self._loop.group_size).held_out_reward
        self._monitors.close()
        if folder := self._folder:
            loop = self._loop
            steps = self._progress.step
            if reward is not None:
                folder.append("evals", {"step": steps, "time_s": self._progress.time_s, "reward_mean": reward})
            figures = {"steps": steps, "updates": steps, "wall_s": self._progress.time_s, "rollbacks": 0}
            about = {"limits": asdict(loop.limits), "setting": loop.setting.model_dump()}
            folder.close(
                {"status": status, "simulated": False, **figures, **about, "warnings": self._terminal.warnings}
            )
            self._progress.records = {}
            self._folder = None
            self._control = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _started(self) -> ControlLoop:
        if self._path and not self._folder:
            resumes = self._progress.step > 0 and (self._path / "steps.jsonl").exists()
            if not resumes and self._path.is_dir() and any(self._path.iterdir()):
                raise InputError(f"the run_folder {self._path} is not empty; choose another, or resume that run")
            path = self._path.resolve() if resumes else choose_folder(self._path, "")
            self._folder = RunFolder(path, LoopFile(loop=self._loop), self._policy, resumes)
        if self._folder and self._progress.records:
            self._folder.rewind(self._progress.records)
        self._monitors.start(self._path or Path(self._loop.name), {})
        listeners: list[Listener] = [each for each in (self._folder, self._monitors) if each]
        if not self._quiet:
            listeners.append(self._terminal)
        self._control = ControlLoop(
            self._policy, self._progress.controller, self._loop.learning_rate, self._rule, listeners, load_logic
        )
        return self._control

    def _lacking(self, step: int, last_given: Mapping[str, int]) -> dict[str, list[str]]:
        policy = self._policy
        settings = [str(knob) for knob in self._loop.knobs if policy.mode(knob) != "pinned" and not policy.logic]
        if policy.learning_rate.mode == "auto":
            settings.append("learning_rate")
        recent = {name for name, at in last_given.items() if step - at <= policy.estimation.max_age_steps}
        absent = {setting: [name for name in NEEDS[setting] if name not in recent] for setting in settings}
        return {setting: names for setting, names in absent.items() if names}

    def _tell(self, decision: Decision, observation: Observation) -> None:
        """Print advice whenever it changes, and say once what each setting lacks. The terminal prints the changes."""
        if decision.guard == "advise" and (advice := self._advice(decision)):
            self._say(f"  advice at step {decision.step}: {advice}")
        if observation.step < self._policy.planner.every_steps:
            return
        for setting, absent in observation.lacking.items():
            if setting not in self._progress.told:
                self._progress.told.append(setting)
                self._say(f"warning: {setting} holds, because it needs {' and '.join(absent)}")

    def _advice(self, decision: Decision) -> str | None:
        now = decision.before._asdict() | {"learning_rate_scale": 1.0}
        wanted = {name: value for name, value in decision.inputs["proposed"].items() if value != now[name]}
        last = self._advised
        if all(
            name in last and abs(value - last[name]) <= NEW_ADVICE_SHARE * last[name] for name, value in wanted.items()
        ):
            return None
        self._advised = last | wanted
        changes = ", ".join(f"{name} {now[name]:.3g} -> {value:.3g}" for name, value in wanted.items())
        return f"{changes}: {decision.message}"

    def _say(self, text: str) -> None:
        if not self._quiet:
            self._terminal.say(text)


def _evaluation(observation: Observation) -> dict[str, Any] | None:
    """The record for `evals.jsonl`, if this step brought a held-out score."""
    if observation.held_out_reward is None:
        return None
    return {
        "step": observation.step if observation.held_out_step is None else observation.held_out_step,
        "time_s": observation.time_s,
        "reward_mean": observation.held_out_reward,
        "reward_error": observation.held_out_error,
    }


def _plain(value: Any) -> Any:
    """Turn the numbers of numpy and torch into Python's."""
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    return list(map(_plain, value)) if isinstance(value, list) else getattr(value, "tolist", lambda: value)()
