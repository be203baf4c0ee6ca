"""The workloads that policies are tried on, and the simulated kind of them."""

from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from controller.adaptation import adapted
from controller.policy import Policy
from trimtab.config.policy_file import check_policy
from trimtab.config.profile import Decode
from trimtab.errors import InputError
from trimtab.records.step_record import StepRecord
from trimtab.simulation.processes import Submit
from trimtab.simulation.records import Records
from trimtab.simulation.scenario import ProvingScenario, Scenario
from trimtab.simulation.simulate import simulate
from trimtab.tuning.past_run import PastRun

PERTURBATION = 0.15
"""The standard deviation of the log of each factor in `perturbed`. It is about the error of a calibration."""

Report = Callable[[int, float], bool]
"""Takes the number of a stage of a trial and the gain so far, and says whether the trial should be pruned."""


class TrialScore(NamedTuple):
    value: float
    """Higher is better. The units are the source's own."""
    collapsed: bool = False


class Source(Protocol):
    identity: str
    """Equal for two sources whose scores can be ranked together."""
    simulated: bool
    learns: bool
    """Whether a model really learns, so that the source can judge a learning rate and the numbers about drift."""
    score_name: str

    def measure(self, policy: Policy, seed: int, length: float = 1, report: Report | None = None) -> Future[TrialScore]:
        """Starts a run. One that is cut off by time lasts `length` times as long, and may raise `TrialPruned`."""

    def gain(self, ours: float, theirs: float) -> float:
        """How many times better one value is than another."""

    def past_run(self, policy: Policy) -> PastRun:
        """A run of this workload to learn starting values from. If one has to be made, it is under this policy."""


def behaviour_of(policy: Policy) -> str:
    """Equal for two policies that steer a run alike."""
    return policy.model_dump_json(exclude={"tune": True, "learned": {"sources"}})


class Simulated:
    simulated = True
    score_name = "speed"

    def __init__(self, path: Path, workload: Scenario | PastRun, base: Policy, submit: Submit) -> None:
        self.run = workload if isinstance(workload, PastRun) else None
        scenario = workload.scenario if isinstance(workload, PastRun) else workload
        assert scenario
        if isinstance(scenario, ProvingScenario) and scenario.learner.target_reward is None:
            raise InputError(f"{path}: tuning scores the time to a held-out reward, so set learner.target_reward")
        try:
            check_policy(base, scenario.limits())
        except InputError as error:
            raise InputError(f"{path}: {error}") from None
        self._name = f"a simulation of {path.name}"
        self._scenario = scenario
        self._submit = submit
        self.identity = f"{scenario.model_dump_json(exclude_defaults=True)} {self.run is not None}"
        self.learns = scenario.learner is not None

    def measure(self, policy: Policy, seed: int, length: float = 1, report: Report | None = None) -> Future[TrialScore]:
        if self.run:
            return self._submit(simulated_speed, perturbed(self._scenario, seed), self._as_if_run(policy), seed)
        return self._submit(simulated_speed, self._scenario, policy, seed)

    def gain(self, ours: float, theirs: float) -> float:
        return ours / theirs

    def past_run(self, policy: Policy) -> PastRun:
        return self.run or PastRun.of(self._name, *self._submit(_recorded, self._scenario, policy).result())

    def _as_if_run(self, policy: Policy) -> Policy:
        """Lets what was learned on the run apply to its scenario. The formula can't judge a rate, so it keeps 1."""
        assert self.run
        policy, _ = adapted(policy, self.run.setting, None)
        learned = policy.learned and policy.learned.moved_to(self._scenario.setting())
        policy = policy.model_copy(update={"learned": learned})
        return policy.changed({"start.rate_scale": 1.0 if learned and policy.start.rate_scale else None})


def simulated_speed(scenario: Scenario, policy: Policy, seed: int) -> TrialScore:
    """The inverse of the simulated hours to the scenario's target. The time that a collapse costs is in them."""
    return TrialScore(1 / simulate(scenario, policy, seed)["hours"])


def _recorded(scenario: Scenario, policy: Policy) -> tuple[dict[str, Any], list[StepRecord]]:
    records = Records()
    summary = simulate(scenario, policy, 0, [records])
    return summary, records.steps


def perturbed(scenario: Scenario, seed: int) -> Scenario:
    """Scales the workload and costs by random factors, so that tuning doesn't overfit the one recorded run."""
    factors = np.exp(PERTURBATION * np.random.default_rng([seed, 2]).standard_normal(7)).tolist()
    length, noise, decay, decode, train, sync, move = factors
    profile = scenario.profile
    costs = {
        "decode": Decode.of(profile.decode.curve().slowed(decode)),
        "train_tokens_per_s": profile.train_tokens_per_s / train,
        "publish_s": profile.publish_s * sync,
        "load_s": profile.load_s * sync,
        "move_s": profile.move_s * move,
    }
    scales = {"response_tokens": length, "noise_scale_groups": noise, "ess_decay_per_lag": decay}
    phases = [
        phase.model_copy(update={key: getattr(phase, key) * scale for key, scale in scales.items()})
        for phase in scenario.phase
    ]
    return scenario.model_copy(update={"profile": profile.model_copy(update=costs), "phase": phases})
