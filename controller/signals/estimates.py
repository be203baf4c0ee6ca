"""All the signals together, and the estimates of the run that the planner takes from them."""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from controller.knobs import Knobs
from controller.model.costs import Costs
from controller.model.fitting import Array
from controller.model.goodput import Learning
from controller.model.latency import LatencyCurve
from controller.model.outline import Timings
from controller.model.pipeline import Prediction, Settings, predict
from controller.model.search import settings_of
from controller.model.workload import Lengths, Workload
from controller.observation import Observation, Outline
from controller.policy import Estimation, Policy
from controller.signals.average import OUTLIER_FACTOR, Average
from controller.signals.costs import CostSignals
from controller.signals.drift import DriftSignals
from controller.signals.episodes import EpisodeSignals
from controller.signals.gain import BestRate, GainCurve
from controller.signals.gain_sum import GainSum
from controller.signals.learning import LearningSignals, Noise
from controller.signals.lengths import LengthSignals
from controller.signals.outline import OutlineSignals
from controller.signals.pace import Correction
from controller.watchdog.health import Health
from controller.watchdog.score import Score

ENDLESS_GROUPS = 1e9
BEYOND_A_BOUND = 2.0
"""A noise scale that is only known to exceed a bound is planned for as this multiple of the bound."""


@dataclass(frozen=True)
class Estimates:
    costs: Costs
    work: Workload
    learning: Learning
    noise_known: bool
    """Whether the noise scale was measured. If not, `learning` has a stand-in, and the batch size must not change."""
    noise: Noise | None = None
    """The measured noise scale with its interval. Without it, `learning` is taken to be exact."""
    timings: Timings | None = None
    """For a loop that only times its phases, these replace `costs` and `work`."""
    correction: Correction | None = None
    cost_signals: CostSignals | None = None
    """Where `costs` came from. Without them, `costs` is taken to be exact."""

    def at_cost_extremes(self) -> list["Estimates"]:
        if self.cost_signals is None:
            return [self]
        return [replace(self, costs=costs) for costs in self.cost_signals.extremes(self.costs)]

    def against_a_move(self, direction: int) -> "Estimates":
        if self.cost_signals is None:
            return self
        return replace(self, costs=self.cost_signals.against_a_move(self.costs, direction))

    def corrected(self, correction: Correction | None, slots: int, now: Knobs) -> "Estimates":
        """The trainer is timed directly, so if all steps are surely slower than modelled, sampling is the cause.

        It may not be with an environment, or while scoring sets the pace. What slower engines don't explain is left as
        a factor on every step.
        """
        if correction is None or correction.level <= 0 or self.timings or self.work.episodes:
            return replace(self, correction=correction)
        today = self.modelled(slots, settings_of(now))
        if today.scoring_s >= np.maximum(today.trainer_s, today.sampler_s):
            return replace(self, correction=correction)
        slowed = replace(self, costs=self.costs.slowed(sampling=math.exp(correction.level), training=1))
        explained = math.log((slowed.modelled(slots, settings_of(now)).step_s / today.step_s).item())
        return replace(slowed, correction=correction._replace(level=correction.level - explained))

    def predict(self, slots: int, settings: Settings) -> Prediction:
        """The model's prediction, corrected by the step times that were measured."""
        prediction = self.modelled(slots, settings)
        if self.correction is None:
            return prediction
        return replace(prediction, step_s=prediction.step_s * self.correction.factor(slots, settings))

    def modelled(self, slots: int, settings: Settings) -> Prediction:
        if self.timings:
            return self.timings.predict(slots, settings)
        return predict(self.costs, self.work, slots, settings)

    @property
    def noise_scales(self) -> Array:
        """A column with the likely noise scale, and then each end of its interval."""
        noise = self.noise
        if noise is None:
            return np.array([[self.learning.noise_groups]])
        likely = BEYOND_A_BOUND * noise.low if noise.is_lower_bound else noise.groups
        return np.array([[likely], [noise.low], [min(noise.high, ENDLESS_GROUPS)]])


@dataclass(frozen=True)
class Signals:
    costs: CostSignals = field(default_factory=CostSignals)
    lengths: LengthSignals = field(default_factory=LengthSignals)
    learning: LearningSignals = field(default_factory=LearningSignals)
    starved_share: Average = field(default_factory=Average)
    deadline_wait_share: Average = field(default_factory=Average)
    drift: DriftSignals = field(default_factory=DriftSignals)
    health: Health = field(default_factory=Health)
    scoring_share: Average = field(default_factory=Average)
    """The share of the time for which the reward workers are busy."""
    step_s: Average = field(default_factory=Average)
    episodes: EpisodeSignals = field(default_factory=EpisodeSignals)
    idle_share: Average = field(default_factory=Average)
    """The share of the time in which the trainer takes no step. Unlike `starved_share`, it includes time spent lent."""
    outline: OutlineSignals = field(default_factory=OutlineSignals)
    gain_sum: GainSum = field(default_factory=GainSum)
    gain_curve: GainCurve = field(default_factory=GainCurve)

    def observe(self, observation: Observation, settings: Estimation, rate_scale: float) -> "Signals":
        """`rate_scale` is the multiple of the job's learning rate that the step used."""
        interval_s = observation.interval_s

        def with_share(average: Average, seconds: float) -> Average:
            if observation.moved or not interval_s > 0 or not 0 <= seconds <= interval_s:
                return average
            return average.add(seconds / interval_s, observation.step, settings.half_life_steps)

        batch = observation.batch
        starved_s = observation.slot_s.get("starved", 0) / observation.trainer_ranks
        scoring_s = batch.groups * batch.scoring_s / (observation.limits.reward_workers or math.inf)
        idle_s = max(0.0, interval_s - observation.trainer.train_s - observation.trainer.publish_s)
        drift = self.drift.observe(observation, settings, rate_scale)
        health = self.health.observe(observation)
        return Signals(
            costs=self.costs.observe(observation, settings),
            lengths=self.lengths.observe(observation, settings),
            learning=self.learning.observe(observation, settings, rate_scale),
            starved_share=with_share(self.starved_share, starved_s),
            deadline_wait_share=with_share(self.deadline_wait_share, observation.deadline_wait_s),
            drift=drift,
            gain_curve=self.gain_curve.observe(observation, drift.travel),
            health=health,
            scoring_share=with_share(self.scoring_share, min(scoring_s, interval_s)),
            step_s=self.step_s.add(self.step_s.clipped(interval_s), observation.step, settings.half_life_steps),
            episodes=self.episodes.observe(observation, settings),
            idle_share=with_share(self.idle_share, idle_s),
            outline=self.outline.observe(observation, settings),
            gain_sum=self.gain_sum.observe(observation, health.reward),
        )

    @property
    def best_rate(self) -> BestRate:
        return self.gain_curve.best_rate(self.health.taught_share.mean)

    def missing(self, step: int, settings: Estimation, outline: Outline | None = None) -> list[str]:
        """The names of the signals that planning needs, but that have too few readings or only old ones."""
        needed = {
            "decode latency": self.costs.decode.level,
            "trainer speed": self.costs.train.level,
            "response lengths": self.lengths.trained_mean,
        }
        if outline:
            needed = {"step time": self.outline.log_batch}
        return [name for name, average in needed.items() if not self._usable(average, step, settings)]

    def estimates(self, policy: Policy, observation: Observation, start_batch_groups: int) -> Estimates:
        noise = self.learning.noise()
        noise_known = noise is not None and self._usable(self.learning.signal, observation.step, policy.estimation)
        linear, square = self.learning.lag_variance()
        schedule = observation.schedule_scale
        step_kl = (self.drift.step_kl or 0.0) * schedule**2
        learning = Learning(
            noise_groups=noise.groups if noise else observation.knobs.batch_groups,
            start_batch_groups=start_batch_groups,
            lag_variance=(linear * schedule, square * schedule**2),
            bias_per_lag=policy.planner.bias_per_lag,
            rate_scale_bounds=policy.learning_rate.bounds,
            drift_cost=policy.planner.bias_per_kl * step_kl * self.drift.travel_share.mean_or(1.0),
            clip_cost=self.learning.clip_cost * schedule,
            momentum=observation.limits.momentum,
        )
        costs, work = self._costs_and_work(policy, observation)
        if observation.outline:
            timings = self.outline.estimate(observation.outline.overlapped)
            return Estimates(costs, work, learning, noise_known, noise, timings=timings)
        return Estimates(costs, work, learning, noise_known, noise, cost_signals=self.costs)

    def move_s(self, observation: Observation) -> float:
        """The pause of a role move. Until one has been timed, it is guessed."""
        return self.costs.move_s.mean_or(observation.interval_s if observation.outline else self.costs.guessed_move_s)

    def describe(self, step: int) -> dict[str, dict[str, float]]:
        """The value, sample count and age of each measured signal, for the record of a decision."""
        averages: dict[str, Average | Score] = {
            "response_tokens": self.lengths.trained_mean,
            "response_growth_per_step": self.lengths.trend,
            "skipped_share": self.lengths.skipped_share,
            "ess": self.learning.ess,
            "sequence_ess": self.learning.sequence_ess,
            "noise_signal": self.learning.signal,
            "noise_variance": self.learning.variance,
            "log_step_kl": self.drift.log_step_kl,
            "reward": self.health.reward,
            "entropy": self.health.entropy,
            "scoring_s": self.costs.scoring_s,
            "turns": self.episodes.turns,
            "environment_wait_s": self.episodes.wait_s,
            "publish_s": self.costs.publish_s,
            "load_s": self.costs.load_s,
            "lend_s": self.costs.lend_s,
            "move_s": self.costs.move_s,
            "starved_share": self.starved_share,
            "deadline_wait_share": self.deadline_wait_share,
        }
        return {
            name: {"value": average.mean, "samples": average.samples, "age_steps": step - average.step}
            for name, average in averages.items()
            if average.samples
        }

    def _costs_and_work(self, policy: Policy, observation: Observation) -> tuple[Costs, Workload]:
        limits = observation.limits
        if observation.outline:  # nothing is known of these but the cost of a role move
            costs = Costs(LatencyCurve(0, 0, 0), 0, math.inf, 0, 0, move_s=self.move_s(observation))
            return costs, Workload(limits.group_size, 0, Lengths(1, 1, np.ones(1), 1))
        work = self.lengths.estimate(limits.group_size, limits.max_tokens)
        if limits.replaces_equal:  # each group of the batch brings those that it replaced
            work = replace(work, group_size=round(work.group_size / max(1 - work.skipped_share, 1 / OUTLIER_FACTOR)))
        if now := observation.episodes:
            most = now if policy.episodes.mode == "advise" else policy.episode_bounds(limits, now)[1]
            work = replace(work, episodes=self.episodes.estimate(most))
        return self.costs.estimate(limits.kv_capacity_tokens, limits.reward_workers), work

    def _usable(self, average: Average, step: int, settings: Estimation) -> bool:
        fewest = 1 if self.step_s.mean >= settings.long_step_s else settings.min_samples
        return average.samples >= fewest and step - average.step <= settings.max_age_steps
