"""The watchdog's verdict on a run, from its scores, its vital signs and its extremes. The package states the law."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import NamedTuple

from controller.decision import Alarm, Plateau
from controller.observation import BatchReading, Observation
from controller.signals.average import Average
from controller.watchdog.extremes import Extremes, Teaching
from controller.watchdog.score import Level, Rise, Score
from controller.watchdog.thresholds import (
    DIP,
    ENTROPY_FACTOR,
    FAR,
    LEAST_ENTROPY,
    LEAST_GAP,
    LIKELY_ERRORS,
    RECENT_STEPS,
    SURE_ERRORS,
    WINDOW_STEPS,
)
from controller.watchdog.vitals import Vitals

OPENING_STEPS = WINDOW_STEPS // 2
"""The first batches have the shortest responses, which may earn more."""
LARGEST = 1e30
"""A larger reading is a fault, and counts as missing."""


class Concern(NamedTuple):
    """One cause of a warning: what was measured, and the latest step that showed it."""

    cause: str
    step: int


@dataclass(frozen=True)
class Health:
    reward: Score = field(default_factory=Score)
    held_out: Score = field(default_factory=Score)
    gains: tuple[Rise, ...] = ()
    """The measured gain of each recent step. It is 0 with no error where none was measured."""
    lags: tuple[int, ...] = ()
    """The highest lag of each recent batch."""
    extremes: Extremes = field(default_factory=Extremes)
    teaching: Teaching = field(default_factory=Teaching)
    vitals: Vitals = field(default_factory=Vitals)
    excused_at_reward: float = 0.0
    """The best reward when a rise of it last excused the vital signs."""

    concerns: Mapping[str, Concern] = field(default_factory=dict)
    """The causes of the present warning, by the signal that shows each."""
    collapse: str | None = None
    """While the run is collapsed, this says what was measured when that was noticed."""
    collapse_step: int = 0
    """The step at which the latest collapse was noticed."""
    plateau: Plateau | None = None
    plateau_step: int = 0
    """The step at which the run was last found to have stopped learning."""
    healthy_step: int = 0
    """The latest step whose weights are known to be good. Rewards come from older weights, so it trails the run."""
    healthy_entropy: float = 0.0
    """The entropy when the run was last sound."""
    doubted_steps: int = 0
    """For how many steps in a row the reward has been below its best, or has come under an alarm."""

    @property
    def alarm(self) -> Alarm | None:
        if self.collapse:
            return "collapse"
        return "warning" if self.concerns else None

    @property
    def alarm_cause(self) -> str | None:
        return self.collapse or "; ".join(concern.cause for concern in self.concerns.values()) or None

    @property
    def is_sound(self) -> bool:
        """Whether the run was near its best at its latest step, with no alarm."""
        return self.healthy_step > 0 and not self.doubted_steps and not self.alarm

    @property
    def may_raise_rate(self) -> bool:
        """Whether nothing at all speaks against a higher learning rate, even short of a warning."""
        is_rising = self.vitals.entropy.is_rising() or self.vitals.gap.is_rising(LEAST_GAP)
        return not (self.alarm or self.doubted_steps or is_rising or self.gradient_left < 1)

    @property
    def entropy(self) -> Average:
        return self.vitals.entropy.average

    @property
    def lowest_entropy(self) -> float | None:
        return self.vitals.entropy.lowest

    @property
    def taught_share(self) -> Average:
        return self.teaching.share

    @property
    def gradient_left(self) -> float:
        return self.teaching.gradient_left

    def afresh(self, step: int) -> "Health":
        """Forget what the training reward has shown, and take this step as good."""
        return Health(held_out=self.held_out, teaching=self.teaching, vitals=self.vitals.restarted(), healthy_step=step)

    def without_held_out(self) -> "Health":
        """Forget the held-out scores, as later ones will be of another set."""
        concerns = {signal: concern for signal, concern in self.concerns.items() if signal != "held_out"}
        return replace(self, held_out=Score(), concerns=concerns)

    def observe(self, observation: Observation) -> "Health":
        health = replace(self, vitals=self.vitals.observe(observation), teaching=self.teaching.observe(observation))
        health = health._with_rewards(observation)._with_held_out(observation)._with_gain(observation)
        health = health._with_alarm(observation)._with_new_level(observation.batch)
        return health._with_plateau(observation.step)

    # Taking the readings.

    def _with_rewards(self, observation: Observation) -> "Health":
        """A skipped prompt counts with a stand-in reward. Otherwise, skipping the solved ones would be a fall."""
        batch = observation.batch
        rewards = [float(reward) for reward in (*batch.rewards, *batch.passed_over_rewards)]
        if not len(batch.rewards) or not all(map(_is_number, rewards)):
            return self
        trained = batch.groups if batch.groups > 1 else len(batch.rewards)  # a loop may give one mean for them all
        reading = Level(math.fsum(rewards) / len(rewards), trained + len(batch.passed_over_rewards))
        reward = self.reward.with_groups(rewards) if len(rewards) == reading.groups > 1 else self.reward
        # Means don't show the reward's range, which alone tells a ruined model from an easy first batch.
        reward = reward.add(reading, observation.step, trusts_first=len(rewards) > 1)
        health = replace(self, reward=reward, extremes=self.extremes.add(rewards, observation.step))
        health = health._with_lag(batch.staleness_max)
        if reward.samples == 1:  # a run that resumes with no history starts from good weights too
            health = replace(health, healthy_step=observation.step - 1)
        if reward.samples <= RECENT_STEPS:
            return replace(health, excused_at_reward=reward.mean)
        if reward.best > self.excused_at_reward + reward.notable:
            return replace(health, vitals=self.vitals.excused(), excused_at_reward=reward.best)
        return health

    def _with_lag(self, lag: int) -> "Health":
        """While the lag grows, short responses overtake long ones, and they may earn far more.

        So the batches since this one's oldest group began were sorted by length, and they show no rise and no fall.
        """
        health = replace(self, lags=(*self.lags, lag)[-WINDOW_STEPS:])
        if lag <= max(self.lags, default=0):
            return health
        return replace(health, reward=self.reward.out_of_order(lag + 1), extremes=self.extremes.unstuck())

    def _with_held_out(self, observation: Observation) -> "Health":
        score = observation.held_out_reward
        step = observation.step if observation.held_out_step is None else observation.held_out_step
        is_known = self.held_out.samples and step <= self.held_out.step
        if score is None or not _is_number(score) or is_known:
            return self
        error = observation.held_out_error if _is_number(observation.held_out_error) else None
        return replace(self, held_out=self.held_out.add(Level(score, 1), step, error, self.reward.notable))

    def _with_gain(self, observation: Observation) -> "Health":
        size = observation.trainer.reward_gain
        error = observation.trainer.reward_gain_error
        gain = Rise(0.0, 0.0)
        if size is not None and error and _is_number(size) and _is_number(error):
            gain = Rise(size, error)
        gains = (*self.gains, gain)[-WINDOW_STEPS:]
        return replace(self, gains=gains if any(each.error for each in gains) else ())

    # The alarm, and the last good step.

    def _with_alarm(self, observation: Observation) -> "Health":
        step = observation.step
        batch = observation.batch
        may_be_the_prompts = self._may_be_the_prompts(batch)
        # A warning outlasts its cause by a few steps, so that a signal at its threshold doesn't switch it on and off.
        concerns = {signal: each for signal, each in self.concerns.items() if step - each.step < 2 * RECENT_STEPS}
        for signal, cause in self._causes_of_warning(may_be_the_prompts).items():
            concerns[signal] = Concern(cause, step)
        health = replace(self, concerns=concerns)
        if self.reward.step != step or self.reward.samples <= RECENT_STEPS:
            return health

        if self._is_near_its_best and not concerns:
            sampled_by = step - 1 - batch.staleness_max - RECENT_STEPS
            health = replace(health, healthy_step=max(self.healthy_step, sampled_by), doubted_steps=0)
            return replace(health, healthy_entropy=self.vitals.entropy.mean, collapse=None)
        health = replace(health, doubted_steps=self.doubted_steps + 1)
        if self._is_near_its_best:
            return replace(health, collapse=None)
        if self.collapse:
            return health
        if collapse := self._cause_of_collapse(batch, may_be_the_prompts):
            return replace(health, collapse=collapse, collapse_step=step)
        return health

    def _with_new_level(self, batch: BatchReading) -> "Health":
        """A lower reward that may only mean harder prompts becomes the baseline once it has lasted."""
        reward = self.reward
        settled_lower = reward.samples == OPENING_STEPS and reward.mean < reward.first.mean
        has_lasted = settled_lower or (self.doubted_steps >= WINDOW_STEPS and not self._is_near_its_best)
        if self.collapse or not has_lasted or not self._may_be_the_prompts(batch):
            return self
        return replace(self, reward=reward.restarted(), excused_at_reward=reward.mean)

    def _causes_of_warning(self, may_be_the_prompts: bool) -> dict[str, str]:
        causes = self.vitals.runaways()
        has_two_signs = self.reward.dip_evidence > LIKELY_ERRORS and self.vitals.entropy.is_rising(LEAST_ENTROPY)
        if (self.reward.has_dipped or has_two_signs) and not may_be_the_prompts:
            causes["reward"] = _fall_in_words("the reward", self.reward)
        if self.held_out.has_dipped:
            causes["held_out"] = _fall_in_words("the held-out reward", self.held_out)
            if self.reward.samples and not self.reward.has_dipped:
                causes["held_out"] += ", while the training reward held"
        for steps, gain in enumerate(self._summed_gains(), 1):
            if steps >= RECENT_STEPS and -gain.size > max(SURE_ERRORS * gain.error, self.reward.dip_depth):
                causes["gain"] = f"the last {steps} steps lost {-gain.size:.2g} of reward, by the measured gain"
                break
        if self._spent_entropy(FAR):
            causes["spent_entropy"] = self._spent_entropy_in_words()
        return causes

    def _cause_of_collapse(self, batch: BatchReading, may_be_the_prompts: bool) -> str | None:
        extremes = self.extremes
        if self.reward.has_fallen and not may_be_the_prompts:
            return _fall_in_words("the reward", self.reward)
        is_stuck = extremes.is_surely_stuck or (extremes.is_stuck and self.vitals.entropy_exploded)
        if is_stuck and extremes.stuck_steps > max(self.lags, default=0):  # a lower limit leaves the long ones for last
            return extremes.stuck_in_words()
        may_have_gained = self.reward.mean > self.reward.first.mean + 2 * self.reward.notable
        if self._spent_entropy(FAR) and not may_have_gained and len(batch.rewards) > 1:  # means don't show the range
            return self._spent_entropy_in_words()
        return None

    def _may_be_the_prompts(self, batch: BatchReading) -> bool:
        """Whether a fall may only mean harder prompts, as it may in a run's opening, or if they are not shuffled."""
        reward = self.reward
        if reward.samples <= OPENING_STEPS and not reward.has_gained and not self._is_near_floor:
            return True
        lowest = self.extremes.lowest
        reward_is_gone = reward.mean - lowest < (reward.best - lowest) / FAR
        before = self.healthy_entropy or self.vitals.entropy.first
        entropy_held = before / ENTROPY_FACTOR <= self.vitals.entropy.mean <= before * ENTROPY_FACTOR
        return batch.in_file_order and entropy_held and not reward_is_gone and not self.held_out.has_dipped

    @property
    def _is_near_its_best(self) -> bool:
        is_stuck = self.extremes.stuck_steps > 0
        is_amiss = is_stuck or self._is_near_floor or self._spent_entropy(ENTROPY_FACTOR)
        return self.reward.is_near_its_best and not is_amiss

    @property
    def _is_near_floor(self) -> bool:
        """Whether the reward is nearer to the lowest than to where it began. One lucky response doesn't change that."""
        return self.reward.mean < (self.reward.first.mean + self.extremes.lowest) / 2

    def _spent_entropy(self, factor: float) -> bool:
        """Whether the entropy has fallen by this factor for nothing. A good model may well grow sure of itself."""
        reward = self.reward
        entropy = self.vitals.entropy
        if not reward.samples or entropy.mean * factor >= entropy.first or reward.has_gained:
            return False
        middle = (self.extremes.lowest + self.extremes.highest) / 2
        return reward.best < middle + reward.notable

    def _spent_entropy_in_words(self) -> str:
        entropy = self.vitals.entropy
        fall = f"the entropy fell from {entropy.first:.2g} to {entropy.mean:.2g}"
        return f"{fall}, while the reward only went from {self.reward.first.mean:.3g} to {self.reward.mean:.3g}"

    def _summed_gains(self) -> list[Rise]:
        """The measured gain of the last step, of the last two, and so on."""
        return list(accumulate(reversed(self.gains), Rise.plus))

    # Whether the run has stopped learning.

    def _with_plateau(self, step: int) -> "Health":
        plateau = self._plateau()
        if plateau == self.plateau:
            return self
        return replace(self, plateau=plateau, plateau_step=self.plateau_step if self.plateau else step)

    def _plateau(self) -> Plateau | None:
        """Either kind takes more evidence to begin than to last."""
        reward = self.reward
        if self.collapse or reward.has_dipped or reward.samples < OPENING_STEPS:
            return None
        if self.extremes.top_share.mean >= 1 - (DIP if self.plateau == "solved" else 1 / FAR):
            return "solved"
        rise = reward.late_rise(fewest=WINDOW_STEPS)
        if rise is None:
            return None
        rises = [each for each in (rise, self.held_out.late_rise(), *self._summed_gains()[-1:]) if each]
        errors = LIKELY_ERRORS if self.plateau else 1.0
        if any(each.size > errors * each.error for each in rises):
            return None
        is_sure = rise.size + LIKELY_ERRORS * rise.error <= reward.notable
        return "stalled" if is_sure or self.plateau == "stalled" else None


def _is_number(value: float | None) -> bool:
    return value is not None and abs(value) < LARGEST


def _fall_in_words(name: str, score: Score) -> str:
    latest = score.recent[-1]
    return f"{name} fell from {score.peak.mean:.3g} to {latest.mean:.3g} (give or take {score.error(latest):.1g})"
