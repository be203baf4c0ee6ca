"""The one gate. A change is made once the gain that has surely been forgone exceeds the cost of the change.

    cost     = the pause of a role move + `change_cost_steps` steps, in seconds
    forgone  = the seconds for which the change has been wanted, times the share of them that it would have saved
    act when   min(forgone, what the time left can still save) >= `payback_factor` x cost

So a large gain is taken at once, a small one when it has lasted, and a load that swings back first causes no change.
Each rule has one account, which starts again from zero when the rule stops wanting that kind of change.

A gain from turning a knob back contradicts the gain for which it was turned. Only what the new claim adds to the old is
sure, and the old one fades over `max_age_steps`.
"""

import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from controller.decision import Change
from controller.knobs import Knob, Knobs, direction
from controller.model.fitting import Array
from controller.model.pipeline import Settings
from controller.observation import Observation
from controller.policy import Policy

LEAST_CLAIM = 0.1
"""However little a change was to save, turning it back within `max_age_steps` must save this share of the time."""


class Account(NamedTuple):
    kind: str
    time_s: float
    """When the change was last weighed."""
    saved_share: float
    """The share of the time that the change would surely save."""
    forgone_s: float
    needed_s: float

    def forgone_by(self, time_s: float) -> float:
        return self.forgone_s + self.saved_share * max(time_s - self.time_s, 0.0)


class Claim(NamedTuple):
    """The last change of a knob, and the share of the time that it was to save."""

    step: int
    direction: int
    saved_share: float


@dataclass(frozen=True)
class Gate:
    accounts: dict[str, Account] = field(default_factory=dict)
    claims: dict[Knob, Claim] = field(default_factory=dict)
    has_moved: bool = False
    """Whether the run has left its starting split."""

    def weigh(
        self, rule: str, change: Change, policy: Policy, observation: Observation, step_s: float
    ) -> tuple[Change, "Gate"]:
        """Return the change with its figures, and with the guard `payback` unless it may be made now."""
        needed_s = policy.guards.payback_factor * (change.pause_s + policy.guards.change_cost_steps * step_s)
        earlier = self.accounts.get(rule)
        if earlier is None or earlier.kind != change.kind:
            earlier = Account(change.kind, observation.time_s - observation.interval_s, 0.0, 0.0, needed_s)

        if change.sure_gain is None:  # the user's rule gives no gain, and is believed once its wish has lasted
            share = 0.0
            forgone_s = needed_s * (earlier.forgone_s / earlier.needed_s if earlier.needed_s else 1.0)
            forgone_s += needed_s / policy.estimation.half_life_steps
            ahead_s = math.inf
        else:
            share = _saved_share(change.sure_gain)
            forgone_s = earlier._replace(saved_share=share).forgone_by(observation.time_s)
            ahead_s = math.inf if observation.remaining_s is None else share * observation.remaining_s

        credit_s = share * step_s * self._head_start_steps(change, policy, observation)
        has_no_gain = change.sure_gain is not None and not share > 0
        is_early = min(forgone_s + credit_s, ahead_s) < needed_s * (1 - 1e-9)
        figures = {"sure_gain": change.sure_gain, "forgone_s": forgone_s + credit_s, "needed_s": needed_s}
        change = replace(change, figures={**change.figures, "gate": figures})
        if has_no_gain or is_early:
            change = replace(change, guard="payback")
        account = Account(change.kind, observation.time_s, share, forgone_s, needed_s)
        return change, replace(self, accounts=self.accounts | {rule: account})

    def after(self, change: Change, observation: Observation) -> "Gate":
        """The accounts that a change outdates are closed, but a role move stays wanted through smaller changes."""
        now = observation.knobs
        if change.slots:  # the knobs suit another size, so the planner is free to correct them
            return Gate(has_moved=True)
        share = _saved_share(change.predicted_gain or 0.0)
        claims = dict(self.claims)
        for knob, value in now.differences(change.target).items():
            claims[knob] = Claim(observation.step, direction(now.get(knob), value), share)
        if change.target.batch_groups < now.batch_groups and change.target.max_staleness > now.max_staleness:
            del claims["max_staleness"]  # it rises only to make room for the groups in flight
        gate = replace(self.closed("undo", "logic", "settings"), claims=claims)
        if change.target.trainers == now.trainers:
            return gate
        return replace(gate.closed("slots", "split"), has_moved=True)

    def uncontradicted(self, settings: Settings, now: Knobs, step: int, max_age_steps: int) -> Array:
        """The share of each of the settings' goodput that is left after the claims that they would turn back on."""
        contradicted = np.zeros(len(settings.trainers))
        for knob, claim in self.claims.items():
            fresh = 1 - (step - claim.step) / max_age_steps
            turns_back = (getattr(settings, knob) - now.get(knob)) * claim.direction < 0
            if fresh >= 0:
                contradicted = np.maximum(contradicted, max(claim.saved_share * fresh, LEAST_CLAIM) * turns_back)
        return 1 - contradicted

    def closed(self, *rules: str) -> "Gate":
        return replace(self, accounts={rule: each for rule, each in self.accounts.items() if rule not in rules})

    def falls_due(self, time_s: float) -> bool:
        """Whether some change would have forgone enough by now, if its gain has held since it was weighed."""
        return any(each.forgone_by(time_s) >= each.needed_s for each in self.accounts.values())

    def _head_start_steps(self, change: Change, policy: Policy, observation: Observation) -> int:
        """Waiting guards against a load that swings back, but no load is known ever to have suited the first split.

        So a young run's first role move is weighed as if the run had already lasted `max_age_steps`.
        """
        if self.has_moved or change.slots or change.target.trainers == observation.knobs.trainers:
            return 0
        return max(policy.estimation.max_age_steps - observation.step, 0)


def _saved_share(gain: float) -> float:
    return max(gain, 0.0) / (1 + max(gain, 0.0))
