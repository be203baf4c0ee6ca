"""The simulated cluster for a scenario with an environment. Its engines generate one turn at a time."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from controller.observation import EpisodeReading
from trimtab.scheduling.ledger import Ticket
from trimtab.simulation.cluster import SimulatedCluster
from trimtab.simulation.episodes import draw_calls
from trimtab.simulation.events import Events
from trimtab.simulation.learner import Learner
from trimtab.simulation.rollouts import Group
from trimtab.simulation.scenario import Scenario


@dataclass(slots=True, eq=False)
class Episode:
    group: Group
    turns_left: list[int]
    """The lengths of the turns to come, the next one last."""
    reading: EpisodeReading
    cached_tokens: int
    """The context up to the end of the last turn."""
    added_tokens: int = 0
    cached_on: int | None = None
    cached_at: float = 0.0
    """That engine's traffic when the last turn ended."""


class TurnCluster(SimulatedCluster):
    """A waiting episode's context stays cached until its engine's traffic has filled the cache's free part once."""

    def __init__(self, scenario: Scenario, seed: int, events: Events, learner: Learner, free_moves: bool) -> None:
        super().__init__(scenario, seed, events, learner, free_moves)
        self._traffic: Counter[int] = Counter()  # the tokens that have entered each engine's cache

    def generate(self, slot: int, ticket: Ticket) -> None:
        engine = self._engines[slot]
        turns = self._parked.pop(ticket.id)
        for number, (turn, tokens, _) in enumerate(turns):
            episode: Episode = turn.episode
            kept = episode.cached_on == slot and self._traffic[slot] - episode.cached_at < engine.free_kv_tokens
            shares_prompt = number > 0 and tokens - turn.lengths[0] == episode.group.prompt
            turn.prefilled_on = engine if kept or shares_prompt else None
            self._traffic[slot] += tokens - (turn.prompt if turn.prefilled_on else 0)
            episode.cached_on = None
        engine.submit(turns)

    def release(self, slot: int) -> None:
        self._traffic[slot] += int(self._costs.kv_capacity_tokens)
        super().release(slot)


class EpisodeCluster(TurnCluster):
    def __init__(self, scenario: Scenario, seed: int, events: Events, learner: Learner, free_moves: bool) -> None:
        super().__init__(scenario, seed, events, learner, free_moves)
        assert scenario.environment
        self._environment = scenario.environment
        self._max_tokens = scenario.max_tokens
        self._rng = np.random.default_rng([seed, 2])
        self._readings_of: dict[int, list[EpisodeReading]] = {}

    def open(self, ticket: Ticket) -> None:
        group = self._groups[ticket.id] = self._prompts.take(ticket.id, self._learner.conditions.phase)
        calls = draw_calls(self._environment, len(group.lengths), self._rng)
        episodes = [self._episode(group, *each) for each in zip(group.lengths, calls, strict=True)]
        self._readings_of[group.id] = [episode.reading for episode in episodes]
        self._events.at(self._events.now + self._environment.reset_s, self._ready, episodes)

    def _episode(self, group: Group, length: int, calls_s: list[float]) -> Episode:
        """An episode ends early if its tokens would run out."""
        observation_tokens = round(self._environment.observation_tokens)
        calls = min(len(calls_s), length - 1, (self._max_tokens - length) // max(observation_tokens, 1))
        turns = calls + 1
        shortest, longer = divmod(length, turns)
        lengths = [shortest + 1] * longer + [shortest] * (turns - longer)
        waits_s = [self._environment.reset_s, *calls_s[:calls]]
        return Episode(group, lengths, EpisodeReading(turns, calls * observation_tokens, waits_s, calls), group.prompt)

    def _ready(self, episodes: list[Episode]) -> None:
        group = episodes[0].group
        if group.id not in self._groups:
            return
        for episode in episodes:
            length = episode.turns_left.pop()
            turn = Group(group.id, episode.cached_tokens, [length], False, 0.0, left=1, episode=episode)
            episode.cached_tokens += episode.added_tokens + length
            self._parked[group.id].append((turn, episode.cached_tokens, length))
        self.coordinator.turns_ready(group.id, len(episodes), self._events.now)

    def _report(self, slot: int, freed_seats: int, whole: list[Group]) -> None:
        for turn in whole:
            episode: Episode = turn.episode
            group = episode.group
            reading = episode.reading
            group.oldest_version = min(group.oldest_version, turn.oldest_version)
            if episode.turns_left:
                episode.added_tokens = reading.observation_tokens // (reading.turns - 1)
                episode.cached_on = slot
                episode.cached_at = self._traffic[slot]
                self._events.at(self._events.now + reading.waits_s[-len(episode.turns_left)], self._ready, [episode])
                continue
            group.left -= 1
            if not group.left:
                self._score(group, slot, self._readings_of.pop(group.id))
        self.coordinator.sampled(slot, freed_seats, self._events.now, self._engines[slot].kv_tokens)
