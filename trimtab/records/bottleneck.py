"""The verdict on what limits a run. The terminal, Prometheus, the report and `advise` all take it from `verdict_on`.

A run goes as fast as its trainers take steps, so the question is what they do when they aren't training. Idle ratios
alone mislead: both roles look busy during a slow weight sync, and both look idle under a tight staleness limit.

The largest notable phase is the bottleneck. If that is the wait for samples, and its causes were measured, the verdict
names the cause. If no phase is notable, the run is balanced, unless the samplers have time to spare.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from controller.explain import SATURATED
from trimtab.records.step_record import StepRecord
from trimtab.records.time_shares import Shares, WaitCauses, shares_of

CODES = (
    "sampling",
    "stragglers",
    "staleness_limit",
    "rewards",
    "environment",
    "weight_sync",
    "switching",
    "training",
    "balanced",
    "unknown",
)
"""The verdicts that one of Trimtab's own runs can get."""
RECENT_STEPS = 20
"""The number of recent steps from which the current bottleneck is judged."""
NOTABLE_WAIT = 0.1
"""Trainers count as waiting when they stand still for at least this share of the time."""
NOTABLE_OVERHEAD = 0.2
"""The share of the time at which weight sync or role moves count as the bottleneck. Every step has some sync."""
NOTABLE_IDLE = 0.25
"""Samplers have spare capacity when at least this share of their time, or of their seats, is unused."""


class Verdict(NamedTuple):
    code: str
    """One of `CODES`, or the name of a phase in `Shares.phases`."""
    sentence: str
    """The verdict with its evidence."""


def bottleneck(steps: Sequence[StepRecord]) -> Verdict:
    """The verdict on one of Trimtab's own runs. Steps without timings are left out."""
    shares = shares_of(steps)
    return verdict_on(shares) if shares else Verdict("unknown", "No step has been timed yet.")


def verdict_on(shares: Shares) -> Verdict:
    notable = _notable_phases(shares)
    if not notable:
        return _with_trainers_fed(shares)
    largest = max(notable, key=notable.__getitem__)
    causes = shares.wait_causes
    if causes and "sampling" in notable:
        waiting = notable["sampling"]
        if causes.short_of_episodes > waiting / 2:
            return _too_few_episodes(waiting, causes)
        if largest == "sampling":
            return _why_trainers_wait(waiting, causes, shares.samplers_idle or 0.0)
    share = f"{notable[largest]:.0%} of the time"
    if largest == "switching":
        return Verdict(largest, f"Role moves limit the run: the trainers stand still {share}.")
    return Verdict(largest, f"{largest.replace('_', ' ').capitalize()} limits the run: it takes {share}.")


def _notable_phases(shares: Shares) -> Mapping[str, float]:
    """The phases that may be named as the bottleneck.

    Where the causes of a wait were measured, a phase counts once it passes its own threshold, however long training
    takes. Timers alone don't show what a shorter wait would cost, so there every phase counts, training too, once the
    trainers stand still for a notable time in all.
    """
    stalls = {phase: share for phase, share in shares.phases.items() if phase != "training"}
    if shares.wait_causes is None:
        stalled = round(sum(stalls.values()), 12)  # or 1% and 9% would add up to less than 10%
        return shares.phases if stalled >= NOTABLE_WAIT else {}
    thresholds = {"sampling": NOTABLE_WAIT}
    return {phase: share for phase, share in stalls.items() if share >= thresholds.get(phase, NOTABLE_OVERHEAD)}


def _too_few_episodes(waiting: float, causes: WaitCauses) -> Verdict:
    key = "environment.max_episodes" if causes.at_max_episodes else "`episodes`"
    few = f"the trainers wait {waiting:.0%} of the time, with too few episodes in flight"
    return Verdict("environment", f"The environment limits the run: {few}. Raise {key}.")


def _why_trainers_wait(waiting: float, causes: WaitCauses, samplers_idle: float) -> Verdict:
    wait = f"the trainers wait {waiting:.0%} of the time"
    both_idle = samplers_idle >= NOTABLE_IDLE
    at_the_limit = causes.deadlines > waiting / 2
    if causes.scorers_busy >= SATURATED:
        busy = f"the reward workers are busy {causes.scorers_busy:.0%} of it"
        return Verdict("rewards", f"Rewards limit the run: {wait}, and {busy}. Raise reward.workers.")
    if both_idle and causes.scoring > waiting / 2:
        slow = f"scoring a group takes {causes.scoring:.0%} of a step"
        return Verdict("rewards", f"Rewards limit the run: {wait}, and {slow}.")
    if causes.longest_episode_wait > 1 / 2 and (at_the_limit or both_idle):
        slow = "for slow calls that reach the staleness limit. Raise that limit, or speed up those calls"
        return Verdict("environment", f"The environment limits the run: {wait}, {slow}.")
    if causes.colocated:
        turns = f"the slots take turns, and sample {waiting:.0%} of the time"
        return Verdict("sampling", f"Sampling limits the run: {turns}.")
    if at_the_limit:
        slow = "mostly for long responses at the staleness limit"
        return Verdict("stragglers", f"Stragglers limit the run: {wait}, {slow}.")
    if both_idle:
        both = f"{wait} and the samplers {samplers_idle:.0%}"
        return Verdict("staleness_limit", f"The staleness limit makes the roles take turns: {both}.")
    return Verdict("sampling", f"Sampling limits the run: {wait} for rollouts.")


def _with_trainers_fed(shares: Shares) -> Verdict:
    busy = f"the trainers compute {shares.phases['training']:.0%} of the time"
    idle = shares.samplers_idle
    empty = shares.seats_empty or 0.0
    if idle is None:
        evidence = busy
    elif idle >= NOTABLE_IDLE:
        evidence = f"{busy}, and the samplers are idle {idle:.0%} of it"
    elif empty >= NOTABLE_IDLE:
        evidence = f"{busy}, and {empty:.0%} of the samplers' seats are empty"
    else:
        return Verdict("balanced", f"Sampling and training are in balance: {busy}, and the samplers are kept busy.")
    return Verdict("training", f"Training limits the run: {evidence}.")
