"""The workloads that policies are tried on. A source gives a policy's speed on a seed, in the source's own units."""

from concurrent.futures import Future
from pathlib import Path
from typing import Protocol

import numpy as np

from controller.policy import Policy
from trimtab.errors import InputError
from trimtab.profile import Decode
from trimtab.simulation.processes import Submit
from trimtab.simulation.scenario import Scenario
from trimtab.simulation.simulate import simulate
from trimtab.steering.policy_file import check_policy

PERTURBATION = 0.15
"""The standard deviation of the log of each factor in `perturbed`. It is about the error of a calibration."""


class Source(Protocol):
    identity: str
    """Equal for two sources whose scores can be ranked together."""
    simulated: bool

    def speed(self, policy: Policy, seed: int, may_prune: bool) -> Future[float]:
        """Starts measuring the policy's speed. With `may_prune`, this may raise `optuna.TrialPruned`."""


class Simulated:
    simulated = True

    def __init__(self, path: Path, scenario: Scenario, perturb: bool, base: Policy, submit: Submit) -> None:
        try:
            check_policy(base, scenario.limits())
        except InputError as error:
            raise InputError(f"{path}: {error}") from None
        self._scenario, self._perturb, self._submit = scenario, perturb, submit
        self.identity = f"{scenario.model_dump_json(exclude_defaults=True)} {perturb}"

    def speed(self, policy: Policy, seed: int, may_prune: bool) -> Future[float]:
        scenario = perturbed(self._scenario, seed) if self._perturb else self._scenario
        return self._submit(simulated_speed, scenario, policy, seed)


def simulated_speed(scenario: Scenario, policy: Policy, seed: int) -> float:
    """The inverse of the simulated hours that the policy takes to reach the scenario's target progress."""
    return 1 / simulate(scenario, policy, seed)["hours"]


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
