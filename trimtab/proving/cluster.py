"""The simulated cluster around a real model. It decides when things happen, and takes their sizes from real tokens."""

from collections.abc import Callable

import numpy as np

from controller.observation import EpisodeReading
from trimtab.proving.engine import PacedEngine, Track
from trimtab.proving.learner import JobLearner
from trimtab.proving.sampling import Play, Turn
from trimtab.scheduling.ledger import Outcome, Ticket
from trimtab.simulation.episode_cluster import TurnCluster
from trimtab.simulation.episodes import draw_waits
from trimtab.simulation.events import Events
from trimtab.simulation.rollouts import Group
from trimtab.simulation.scenario import ProvingScenario


class ProvingCluster(TurnCluster):
    """Without an environment, each rollout is an episode of one turn that needs no time to start."""

    def __init__(self, scenario: ProvingScenario, seed: int, events: Events, learner: JobLearner) -> None:
        super().__init__(scenario, seed, events, learner, free_moves=False)
        self._real = learner
        self._scales = scenario.learner
        self._environment = scenario.environment
        self._rng = np.random.default_rng([seed, 2])
        self._paced: list[PacedEngine] = []
        self._tracks: dict[int, list[Track]] = {}

    def generate(self, slot: int, ticket: Ticket) -> None:
        if ticket.id not in self._groups:
            for track in self._begin(ticket):
                self._park(track, track.group.prompt, track.group.prompt)
        super().generate(slot, ticket)

    def open(self, ticket: Ticket) -> None:
        assert self._environment
        tracks = self._begin(ticket)
        ready_at = self._events.now + self._environment.reset_s
        if not tracks:
            self._events.at(ready_at, self._failed, ticket.id)
            return
        prompt = tracks[0].group.prompt
        self._events.at(ready_at, self._ready, [(track, prompt, prompt) for track in tracks])

    def train(self, tickets: list[Ticket], version: int, learning_rate_scale: float) -> None:
        """The real step is taken when the simulated one ends, so nobody can use its weights before then."""
        for ticket in tickets:
            del self._groups[ticket.id]
        trainers = self.coordinator.roles.trainers
        growth = self.coordinator.scheduler.batch_growth
        seconds, take_step = self._real.plan_step(tickets, version, trainers, learning_rate_scale, growth)
        self._events.at(self._events.now + seconds, lambda _: self._stepped(take_step()))

    def discard(self, tickets: list[Ticket]) -> None:
        super().discard(tickets)
        self._real.restart([ticket.id for ticket in tickets])
        self._tracks.clear()

    def _new_engine(self, report: Callable[[int, list[Group]], None]) -> PacedEngine:
        sampling = self._real.sampling
        scale = self._scales.token_scale
        engine = PacedEngine(self._events, self._costs, self._readings, report, sampling, scale, self._take_real_step)
        self._paced.append(engine)
        return engine

    def _take_real_step(self) -> None:
        self._real.model.engine.resting = {id(turn.rollout) for each in self._paced for turn in each.far_ahead()}
        self._real.sampling.step()

    def _begin(self, ticket: Ticket) -> list[Track]:
        turns = self._real.start_group(ticket.id).first_turns
        prompt = max((len(turn.rollout.prompt) for turn in turns), default=0) * self._scales.prompt_scale
        group = self._groups[ticket.id] = Group(ticket.id, prompt, [], False, 0.0, left=len(turns))
        opening_s = self._environment.reset_s if self._environment else 0.0
        tracks = self._tracks[ticket.id] = [Track(group, turn, [opening_s]) for turn in turns]
        return tracks

    def _park(self, track: Track, cached_tokens: int, context_tokens: int) -> None:
        """A turn has at least one real token, and its engine finds out how many more."""
        length = self._scales.token_scale
        turn = Group(track.group.id, cached_tokens, [length], False, 0.0, left=1, episode=track)
        self._parked[turn.id].append((turn, context_tokens + length, length))

    def _ready(self, turns: list[tuple[Track, int, int]]) -> None:
        group_id = turns[0][0].group.id
        if group_id in self._groups:
            for turn in turns:
                self._park(*turn)
            self.coordinator.turns_ready(group_id, len(turns), self._events.now)

    def _report(self, slot: int, freed_seats: int, whole: list[Group]) -> None:
        for ended in whole:
            track: Track = ended.episode
            track.group.oldest_version = min(track.group.oldest_version, ended.oldest_version)
            if track.turn.following:
                self._await_answer(track, track.turn.following, slot, ended.prompt + ended.lengths[0])
                continue
            track.group.left -= 1
            if not track.group.left:
                self._end(track.turn.play)
        self.coordinator.sampled(slot, freed_seats, self._events.now, self._engines[slot].kv_tokens)

    def _await_answer(self, track: Track, following: Turn, slot: int, cached_tokens: int) -> None:
        assert self._environment
        cached_tokens += track.observed_tokens
        observed = len(following.rollout.prompt) - track.turn.rollout.context_tokens
        track.observed_tokens = observed * self._scales.prompt_scale
        track.turn = following
        track.cached_on = slot
        track.cached_at = self._traffic[slot]
        track.waits_s += draw_waits(self._environment, 1, self._rng)
        turn = track, cached_tokens, cached_tokens + track.observed_tokens
        self._events.at(self._events.now + track.waits_s[-1], self._ready, [turn])

    def _end(self, play: Play) -> None:
        group_id = play.group.id
        reward_s = self._take_scorer() + self._costs.reward_s
        scored_at = self._events.now + reward_s
        if play.error:
            self._events.at(scored_at, self._failed, group_id)
        else:
            outcome = self._scaled(play.score, self._tracks.pop(group_id), reward_s)
            self._events.at(scored_at, self._scored, (group_id, outcome))

    def _scaled(self, real: Outcome, tracks: list[Track], reward_s: float) -> Outcome:
        """The outcome in simulated tokens and seconds. The group's age counts from its first simulated token."""
        prompt_scale = self._scales.prompt_scale
        episodes: list[EpisodeReading] = [
            reading._replace(observation_tokens=reading.observation_tokens * prompt_scale, waits_s=track.waits_s)
            for reading, track in zip(real.episodes, tracks, strict=False)
        ]
        return real._replace(
            oldest_version=min(real.oldest_version, tracks[0].group.oldest_version),
            prompt_tokens=real.prompt_tokens * prompt_scale,
            response_tokens=[tokens * self._scales.token_scale for tokens in real.response_tokens],
            reward_s=reward_s,
            scoring_s=self._costs.reward_s,
            episodes=episodes,
        )

    def _failed(self, group_id: int) -> None:
        if self._groups.pop(group_id, None):
            del self._tracks[group_id]
            self._real.fail(group_id)
            self.coordinator.failed(group_id, self._events.now)
