"""Predicts the step time and the lag of any layout: asynchronous, lending, colocated or synchronous.

A step takes as long as the slowest of four things: the trainer, the samplers and the reward workers (which must produce
a batch for each step), and the stragglers, the long groups that the trainer waits for at their staleness deadline.
An environment is a third stage. Its waits hold no seat, but they make groups later, and only so many episodes may be in
flight at once.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from controller.model.costs import Costs
from controller.model.fitting import Array
from controller.model.workload import Workload

# Corrections for what a model of averages leaves out. They were fitted to the simulator, over random workloads.
AHEAD_SHARE = 0.07
"""A role is ahead of the other, and not merely level with it, once it has this share of its time to spare."""
OWN_GROUP_FACTOR = 1.6
"""While other groups keep coming, a straggler's engine is slowed by this multiple of the load of its own group."""
CROWDING_COST = 0.1
"""Sampling slows by this share for each KV cache that the seats would need beyond the one that there is."""
UNEVEN_ARRIVAL_LAG = 0.25
"""Groups arrive unevenly, so a batch waits this share of a step for its last."""


class Settings(NamedTuple):
    """Candidate values of the knobs, as arrays of equal length."""

    trainers: Array
    batch_groups: Array
    max_staleness: Array
    concurrency: Array
    lending: Array


@dataclass(frozen=True)
class Prediction:
    step_s: Array
    trainer_s: Array
    """The time that the trainer works in a step, including publishing the weights."""
    sampler_s: Array
    """The time that the samplers take to produce a batch with every seat full. A seat runs one rollout."""
    token_s: Array
    """Wall time from one token of a rollout to the next."""
    lag: Array
    scoring_s: Array
    """The time that the reward workers take to score a batch."""
    environment_s: Array
    """The time that a batch takes if as many episodes are in flight as may be."""


def predict(costs: Costs, work: Workload, slots: int, settings: Settings) -> Prediction:
    flow = _Flow(costs, work, slots, settings)
    step_s = flow.step_with_stragglers()
    return Prediction(
        step_s=step_s,
        trainer_s=flow.trainer_s,
        sampler_s=flow.sampler_s,
        token_s=flow.token_s(step_s),
        lag=flow.lag(step_s),
        scoring_s=flow.scoring_s,
        environment_s=flow.environment_s(step_s),
    )


class _Flow:
    def __init__(self, costs: Costs, work: Workload, slots: int, settings: Settings) -> None:
        self.costs = costs
        self.work = work
        self.limit = settings.max_staleness
        self.batch = settings.batch_groups
        lengths = work.lengths
        trainers = np.minimum(settings.trainers, slots)
        samplers = slots - trainers
        self.colocated = samplers == 0
        self.rollouts = self.batch * work.group_size
        self.longest_mean = lengths.longest_mean
        self.longest_wait_s = float(work.episodes.longest_waits_s.mean()) if work.episodes else 0.0

        sequence_tokens = work.prompt_tokens + work.observation_tokens + lengths.mean
        trained_tokens = self.rollouts * sequence_tokens * (1 - work.skipped_share)
        self.trainer_s = costs.train_s(trained_tokens, trainers) + costs.publish_s

        # An engine's time has a fixed part, `base_s` a decode step, and a part that grows with the tokens made.
        self.running = np.minimum(settings.concurrency, max(1, costs.kv_capacity_tokens / work.context_tokens))
        self.full_latency_s = costs.latency(self.running, self.running * work.context_tokens)
        self.base_s = max(costs.latency.base_s, 1e-9)
        tokens = self.rollouts * lengths.mean
        prefill_s = (self.batch * work.prompt_tokens + self.rollouts * self._prefill_of_turns()) * costs.prefill_token_s
        variable_s = tokens * (self.full_latency_s - costs.latency.base_s) / self.running + prefill_s
        # Past a full cache, rollouts get preempted and prefilled again, and queue on one engine while another idles.
        kv_share = settings.concurrency * work.context_tokens / costs.kv_capacity_tokens
        variable_s = variable_s * (1 + CROWDING_COST * np.maximum(0, kv_share - 1))
        sampling_s = variable_s + tokens * self.base_s / self.running  # slot-seconds for a batch, with full seats

        self.group_s = sampling_s / self.batch
        engines = np.where(self.colocated, slots, samplers)
        alone_s = sampling_s / engines + costs.load_s
        lent_s, reprefill_s, lent_share = self._lending(trainers, samplers, sampling_s)
        lends = self.colocated | ((settings.lending > 0) & (alone_s > self.trainer_s + 2 * costs.lend_s))
        self.sampler_s = np.where(lends, lent_s, alone_s)
        queued = (work.group_size - 1) / 2
        lent_slots = np.where(lends, lent_share * trainers, 0)
        self.seats = (samplers + lent_slots) * (settings.concurrency + queued)
        self.full_token_s = self.seats * np.maximum(self.sampler_s, 1e-9) / tokens
        paused_s = np.where(self.colocated, self.trainer_s + costs.lend_s + reprefill_s / slots, costs.load_s)
        self.busy_s = variable_s / engines + paused_s  # the time per step in which a straggler gets no token
        self.burst_s = np.where(self.colocated, self.busy_s, np.minimum(self.busy_s, self.sampler_s))
        self.scoring_s = self.batch * costs.reward_s / costs.reward_workers

    def _prefill_of_turns(self) -> Array | float:
        """The tokens that an episode's later turns prefill: their observations, and any context that was evicted.

        A waiting episode's context stays cached until the engine's traffic has filled the cache's free part once.
        """
        costs = self.costs
        work = self.work
        episodes = work.episodes
        if not episodes:
            return 0.0
        prefill_s = self.running * work.observation_tokens * costs.prefill_token_s
        seated_s = np.maximum(work.lengths.mean * self.full_latency_s + prefill_s, 1e-9)
        traffic = self.running * (work.observation_tokens + work.lengths.mean) / seated_s
        kept_s = np.clip(costs.kv_capacity_tokens - self.running * work.context_tokens, 0, 1e15) / traffic
        evicted = 1 / (1 + (kept_s / max(episodes.median_call_s, 1e-6)) ** 2)
        return work.observation_tokens + evicted * (episodes.turns - 1) * work.context_tokens

    def _with_waits(self, sampling_s: Array, tokens: Array | float, waits_s: Array | float) -> Array:
        """Add waits to the time in which a group's longest response, of so many tokens, is sampled.

        The episode that waits longest is rarely the longest too, so only their means add up in full.
        """
        episodes = self.work.episodes
        if not episodes:
            return sampling_s
        beyond_s = sampling_s * np.maximum(0, 1 - self.work.lengths.mean / tokens)
        return sampling_s - beyond_s + episodes.wait_s + np.hypot(beyond_s, np.maximum(0, waits_s - episodes.wait_s))

    def _group_latency_s(self, step_s: Array, in_bursts: bool = True) -> Array:
        """The mean time from a group's admission until it is scored. Most groups are admitted just after a step."""
        burst_s: Array | float = self.longest_mean * self.base_s
        if in_bursts:
            burst_s += self.burst_s * np.minimum(1, self.seats / self.rollouts)
        full_s = self.longest_mean * self.token_s(self.sampler_s)
        sampling_s = np.minimum(full_s, np.maximum(self.longest_mean * self.token_s(step_s), burst_s))
        return self._with_waits(sampling_s, self.longest_mean, self.longest_wait_s) + self.costs.reward_s

    def environment_s(self, step_s: Array) -> Array:
        """By Little's law. An episode counts as in flight until its whole group is scored, when the next starts."""
        episodes = self.work.episodes
        if not episodes:
            return np.zeros_like(step_s)
        return self.rollouts * self._group_latency_s(step_s, in_bursts=False) / episodes.most

    def _lending(self, trainers: Array, samplers: Array, sampling_s: Array) -> tuple[Array, Array, Array]:
        """Model lending. Returns the step time, the slot-seconds of repeated prefill, and the share of lent seats used.

        A rollout is parked while its slot trains, and still takes a seat. With fewer other samplers, more stay parked.
        """
        costs = self.costs
        work = self.work
        slots = trainers + samplers
        away_s = self.trainer_s + costs.lend_s
        lent_s = np.maximum(0, sampling_s - samplers * (away_s - costs.load_s)) / slots
        parked = np.minimum(self.running, self.limit * self.rollouts * work.lengths.mean / self.longest_mean / slots)
        reprefill_s = trainers * parked * work.given_tokens * costs.prefill_token_s
        step_s = away_s + lent_s + reprefill_s / slots
        return step_s, reprefill_s, np.maximum(lent_s / step_s, (trainers / slots) ** 3)

    def token_s(self, step_s: Array) -> Array:
        """The time per token. Full engines obey Little's law, and throttled ones are faster with smaller batches."""
        return np.minimum(self.full_token_s, self.base_s / np.maximum(1 - self.busy_s / step_s, 1e-6))

    def step_with_stragglers(self) -> Array:
        """Solve `step = trainer + E[(straggler - limit * step)+]` by bisection. The right side falls as step grows."""
        tokens, waits_s, chances = self.work.stragglers(self.batch)
        own_s = self._own_group_s(tokens)
        ready_after = self._ready_after(tokens, waits_s)
        unhindered_s = np.maximum(np.maximum(self.trainer_s, self.sampler_s), self.scoring_s)
        # A trainer with spare time catches up after a short wait. In a long wait the samplers run out of work too.
        spare_steps = np.minimum(1, self.sampler_s / self.trainer_s)
        harmless_s = unhindered_s - self.trainer_s + spare_steps * unhindered_s

        def excess(step_s: Array) -> Array:
            late = ready_after(step_s) + own_s - self.limit * step_s
            trainer_waits = self.trainer_s + (chances * np.maximum(0, late)).sum(axis=0)
            samplers_wait = unhindered_s + (chances * np.maximum(0, late - harmless_s)).sum(axis=0)
            slowest_s = np.maximum(trainer_waits, samplers_wait)
            if self.work.episodes:
                slowest_s = np.maximum(slowest_s, self.environment_s(step_s))
            return slowest_s - step_s

        return _root(excess, unhindered_s)

    def _own_group_s(self, tokens: Array) -> Array:
        """The extra time that a straggler takes because its engine also runs the rest of its group, which is long."""
        curve = self.costs.latency
        siblings = self.work.group_size - 1
        ratio = self.work.lengths.mean / self.longest_mean
        sequences = tokens * (1 + siblings * ratio)
        kv_tokens = tokens**2 / 2 * (1 + siblings * ratio**2)
        own_s = curve.per_sequence_s * sequences + curve.per_kv_token_s * kv_tokens
        # A synchronous step deals its groups whole, so the busiest engine has about one more than the average.
        return np.where(self.limit > 0, OWN_GROUP_FACTOR * own_s, own_s + self.group_s)

    def _ready_after(self, tokens: Array, waits_s: Array | float) -> Callable[[Array], Array]:
        """The time until a group of this length is ready, as a function of the step time.

        It counts from the end of the step before the group's admission.
        """
        drain_s = self.work.lengths.mean * self.full_latency_s
        is_sync = self.limit == 0
        unloaded_s = tokens * self.base_s
        training_s = np.where(self.colocated, self.trainer_s, 0)

        def at(step_s: Array) -> Array:
            drained_share = ((step_s - self.sampler_s) / drain_s).clip(0.0, 1.0)
            free_seats = np.where(is_sync, self.seats, self.seats * drained_share)
            queued = np.maximum(0, 1 - free_seats / self.rollouts) / 2  # it is in the middle of the queue
            steady = queued * self.sampler_s + tokens * self.token_s(step_s)
            burst = self.burst_s + queued * (self.sampler_s - self.burst_s) + unloaded_s
            ready = self._with_waits(np.where(is_sync, burst, np.maximum(steady, burst)), tokens, waits_s)
            return np.maximum(ready, self.scoring_s) + self.costs.reward_s - training_s

        return at

    def lag(self, step_s: Array) -> Array:
        """The mean lag, up to the limit.

        While every seat is taken it follows Applied Compute's `C M / R + rho` (Dong, Goel and Yu, 2026): `C` rollouts
        are in flight, `R` are in a batch, a group's longest response is `M` times the mean, and sampling is `rho` times
        as fast as training. Otherwise the admission window sets it.
        """
        group_s = self._group_latency_s(step_s)
        fed = UNEVEN_ARRIVAL_LAG + (group_s + np.where(self.colocated, 0, self.trainer_s)) / step_s
        windowed = 1 + group_s / np.where(self.colocated, step_s, self.trainer_s)
        throttled = np.clip((step_s / self.sampler_s - 1) / AHEAD_SHARE, 0, 1)
        if self.work.episodes:  # if episodes are scarce, groups are trained as soon as they arrive
            throttled = throttled * np.clip((1 - self.environment_s(step_s) / step_s) / AHEAD_SHARE, 0, 1)
        lag = np.minimum(fed + throttled * (windowed - fed), self.limit)
        # Groups queue for slow reward workers until the staleness limit stops their admission.
        return np.where(self.scoring_s > np.maximum(self.trainer_s, self.sampler_s), self.limit, lag)


def _root(excess: Callable[[Array], Array], low: Array) -> Array:
    """The step time, from `low` up, at which `excess` is zero. It must fall at least as fast as the time grows."""
    at_low = np.maximum(0, excess(low))
    if not at_low.any():
        return low
    high = low + at_low
    at_high = np.minimum(0, excess(high))
    for _ in range(4):
        middle = np.sqrt(low * high)
        at_middle = excess(middle)
        is_short = at_middle > 0
        low = np.where(is_short, middle, low)
        at_low = np.where(is_short, at_middle, at_low)
        high = np.where(is_short, high, middle)
        at_high = np.where(is_short, at_high, at_middle)
    return low + (high - low) * at_low / np.maximum(at_low - at_high, 1e-12)
