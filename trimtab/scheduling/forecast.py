"""Adds the predicted and the measured goodput to each step's record. No decision depends on them."""

import numpy as np

from controller.knobs import Knobs
from controller.model.search import settings_of
from controller.observation import Observation
from controller.planner import goodput
from controller.policy import Policy
from controller.signals.estimates import Estimates
from controller.state import State
from trimtab.records.step_record import StepRecord

REFRESH_STEPS = 8


class Forecast:
    def __init__(self) -> None:
        self._estimates: Estimates | None = None
        self._knobs: Knobs | None = None
        self._predicted = 0.0

    def add_to(self, record: StepRecord, policy: Policy, observation: Observation, state: State) -> None:
        knobs = observation.knobs._replace(trainers=observation.trainer_ranks)
        missing = state.signals.missing(observation.step, policy.estimation, observation.outline)
        if missing or observation.interval_s <= 0:
            record.latency_curve = record.predicted_goodput = record.measured_goodput = None
            return
        if self._estimates is None or knobs != self._knobs or observation.step % REFRESH_STEPS == 0:
            self._estimates = state.estimates(policy, observation)
            self._knobs = knobs
            self._predicted = float(goodput(self._estimates, observation.limits.slots, settings_of(knobs))[0])
        progress = self._estimates.learning.progress(
            np.array(observation.loss_groups), np.array(observation.batch.staleness_mean)
        )
        record.latency_curve = None if observation.outline else vars(self._estimates.costs.latency)
        record.predicted_goodput = self._predicted
        record.measured_goodput = float(progress) / observation.interval_s if observation.taught else 0.0
