"""All the signals together, and the estimates of the run that the planner takes from them."""

from dataclasses import dataclass, field

from controller.model.costs import Costs
from controller.model.goodput import Learning
from controller.model.workload import Workload
from controller.observation import Observation
from controller.policy import Estimation, Policy
from controller.signals.average import Average
from controller.signals.costs import CostSignals
from controller.signals.learning import LearningSignals
from controller.signals.lengths import LengthSignals


@dataclass(frozen=True)
class Estimates:
    costs: Costs
    work: Workload
    learning: Learning
    noise_known: bool
    """Whether the noise scale was measured. If not, `learning` has a stand-in, and the batch size must not change."""


@dataclass(frozen=True)
class Signals:
    costs: CostSignals = field(default_factory=CostSignals)
    lengths: LengthSignals = field(default_factory=LengthSignals)
    learning: LearningSignals = field(default_factory=LearningSignals)
    starved_share: Average = field(default_factory=Average)
    deadline_wait_share: Average = field(default_factory=Average)

    def observe(self, seen: Observation, settings: Estimation, rate_scale: float) -> "Signals":
        def share(average: Average, seconds: float) -> Average:
            usable = not seen.moved and 0 <= seconds <= seen.interval_s > 0
            return average.add(seconds / seen.interval_s if usable else None, seen.step, settings.half_life_steps)

        return Signals(
            self.costs.observe(seen, settings),
            self.lengths.observe(seen, settings),
            self.learning.observe(seen, settings, rate_scale),
            share(self.starved_share, seen.slot_s.get("starved", 0) / seen.trainer_ranks),
            share(self.deadline_wait_share, seen.deadline_wait_s),
        )

    def missing(self, step: int, settings: Estimation) -> list[str]:
        """The names of the signals that planning needs, but that have too few readings or only old ones."""
        needed = {
            "decode latency": self.costs.decode.level,
            "trainer speed": self.costs.train.level,
            "response lengths": self.lengths.trained_mean,
        }
        return [name for name, average in needed.items() if not _usable(average, step, settings)]

    def estimates(self, policy: Policy, seen: Observation, start_batch_groups: int) -> Estimates:
        batch, learning = seen.knobs.batch_groups, self.learning
        noise = learning.noise_groups(batch)
        known = noise is not None and _usable(learning.signal, seen.step, policy.estimation)
        return Estimates(
            self.costs.estimate(seen.limits.kv_capacity_tokens),
            self.lengths.estimate(seen.limits.group_size, seen.limits.max_tokens),
            Learning(
                noise_groups=noise or batch,
                start_batch_groups=start_batch_groups,
                lag_variance=learning.lag_variance(),
                bias_per_lag=policy.planner.bias_per_lag,
                rate_scale_bounds=policy.learning_rate.bounds,
            ),
            known,
        )

    def describe(self, step: int) -> dict[str, dict[str, float]]:
        """The value, sample count and age of each measured signal, for the record of a decision."""
        costs, lengths, learning = self.costs, self.lengths, self.learning
        averages = {
            "response_tokens": lengths.trained_mean,
            "response_growth_per_step": lengths.trend,
            "skipped_share": lengths.skipped_share,
            "ess": learning.ess,
            "sequence_ess": learning.sequence_ess,
            "noise_signal": learning.signal,
            "noise_variance": learning.variance,
            "publish_s": costs.publish_s,
            "load_s": costs.load_s,
            "lend_s": costs.lend_s,
            "move_s": costs.move_s,
            "starved_share": self.starved_share,
            "deadline_wait_share": self.deadline_wait_share,
        }
        return {
            name: {"value": average.mean, "samples": average.samples, "age_steps": step - average.step}
            for name, average in averages.items()
            if average.samples
        }


def _usable(average: Average, step: int, settings: Estimation) -> bool:
    return average.samples >= settings.min_samples and step - average.step <= settings.max_age_steps
