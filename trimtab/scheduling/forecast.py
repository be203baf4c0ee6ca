"""Adds the predicted and the measured goodput to each step's record. No decision depends on them."""

from typing import Any

import numpy as np

from controller.knobs import Knobs
from controller.model.search import settings_of
from controller.observation import Observation
from controller.planner import goodput
from controller.policy import Policy
from controller.signals.estimates import Estimates
from controller.state import State

REFRESH_STEPS = 8


class Forecast:
    def __init__(self) -> None:
        self._estimates: Estimates | None = None
        self._knobs: Knobs | None = None
        self._predicted = 0.0

    def record(self, policy: Policy, observation: Observation, state: State) -> dict[str, Any]:
        """Return the fields for the record. Goodput is in noise-free steps a second."""
        knobs = observation.knobs._replace(trainers=observation.trainer_ranks)
        if (
            state.signals.missing(observation.step, policy.estimation, observation.outline)
            or observation.interval_s <= 0
        ):
            return dict.fromkeys(("latency_curve", "predicted_goodput", "measured_goodput"))
        if self._estimates is None or knobs != self._knobs or observation.step % REFRESH_STEPS == 0:
            self._estimates, self._knobs = state.estimates(policy, observation), knobs
            self._predicted = float(goodput(self._estimates, observation.limits.slots, settings_of(knobs))[0])
        progress = self._estimates.learning.progress(
            np.array(observation.loss_groups), np.array(observation.batch.staleness_mean)
        )
        return {
            "latency_curve": None if observation.outline else vars(self._estimates.costs.latency),
            "predicted_goodput": self._predicted,
            "measured_goodput": float(progress) / observation.interval_s if observation.taught else 0.0,
        }
