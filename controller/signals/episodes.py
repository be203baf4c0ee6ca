"""Measures what an environment adds to an episode: turns, observations and waits. `../episodes.py` sets the limit."""

from dataclasses import dataclass, field

import numpy as np

from controller.model.fitting import Array
from controller.model.workload import Episodes
from controller.observation import Observation
from controller.policy import Estimation
from controller.signals.average import Average
from controller.signals.lengths import TAIL_GROUPS


@dataclass(frozen=True)
class EpisodeSignals:
    turns: Average = field(default_factory=Average)
    observation_tokens: Average = field(default_factory=Average)
    wait_s: Average = field(default_factory=Average)
    median_call_s: Average = field(default_factory=Average)
    longest_waits_s: Array = field(default_factory=lambda: np.zeros(0))
    """For each recent group, the total wait of the episode that waited longest."""
    limited_share: Average = field(default_factory=Average)
    """The share of the time in which only the limit on episodes kept free seats empty."""

    def observe(self, observation: Observation, settings: Estimation) -> "EpisodeSignals":
        groups = observation.batch.episodes
        if not groups:
            return self
        episodes = [episode for group in groups for episode in group]
        waits_s = [[sum(episode.waits_s) for episode in group] for group in groups]
        calls_s = [seconds for episode in episodes for seconds in episode.calls_s]

        def averaged(average: Average, value: float | np.floating | None) -> Average:
            reading = None if value is None else float(value)
            return average.add(reading, observation.step, 2 * settings.half_life_steps, len(groups))

        observation_tokens = np.mean([episode.observation_tokens for episode in episodes])
        limited_share = observation.episode_limit_s / max(observation.interval_s, 1e-9)
        return EpisodeSignals(
            turns=averaged(self.turns, np.mean([episode.turns for episode in episodes])),
            observation_tokens=averaged(self.observation_tokens, observation_tokens),
            wait_s=averaged(self.wait_s, sum(map(sum, waits_s)) / len(episodes)),
            median_call_s=averaged(self.median_call_s, np.median(calls_s) if calls_s else None),
            longest_waits_s=np.append(self.longest_waits_s, list(map(max, waits_s)))[-TAIL_GROUPS:],
            limited_share=averaged(self.limited_share, limited_share),
        )

    def estimate(self, most: int) -> Episodes | None:
        if not self.turns.samples:
            return None
        return Episodes(
            turns=self.turns.mean,
            observation_tokens=self.observation_tokens.mean,
            wait_s=self.wait_s.mean,
            median_call_s=self.median_call_s.mean,
            longest_waits_s=np.sort(self.longest_waits_s),
            most=most,
        )
