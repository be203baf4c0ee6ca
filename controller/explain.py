"""Puts the measurements behind a change into words."""

from controller.knobs import Knob, Knobs
from controller.model.search import settings_of
from controller.observation import Observation
from controller.policy import Policy
from controller.signals.estimates import Estimates, Signals
from controller.signals.learning import Noise

SATURATED = 0.85
"""Reward workers limit a run once they are busy for this share of the time."""
SCORING_READINGS = 4
ENVIRONMENT_READINGS = 12
"""The steps that are measured before a warning."""
NOTABLE_SHARE = 0.2
"""An environment limits a run once the trainer waits for this share of the time."""


def explain(target: Knobs, observation: Observation, signals: Signals, estimates: Estimates) -> tuple[str, str]:
    """The reason code of the main change, and a message that gives the measurement behind each change."""
    now = observation.knobs
    today = estimates.predict(observation.limits.slots, settings_of(now._replace(lending=0)))
    balance = f"a batch takes {today.sampler_s[0]:.3g} s to sample and {today.trainer_s[0]:.3g} s to train"
    noise = noise_in_words(estimates.noise) if estimates.noise else "one group gives no reading of the noise"
    lag = _lag_in_words(observation, signals)
    if estimates.learning.drift_cost:
        why_lower = "less drift is worth more than the speed"
    else:
        why_lower = "a lower limit costs no speed"
    context = f"contexts average {estimates.work.context_tokens:.0f} tokens"
    # The knobs are in order of importance.
    for_a_fall: dict[Knob, tuple[str, str]] = {
        "trainers": ("more_samplers", balance),
        "lending": ("lending_off", "lending costs more than it saves"),
        "batch_groups": ("smaller_batch", noise),
        "max_staleness": ("lower_limit", f"{lag}, and {why_lower}"),
        "concurrency": ("lower_concurrency", f"{context}, and more seats only add lag"),
    }
    for_a_rise: dict[Knob, tuple[str, str]] = {
        "trainers": ("more_trainers", balance),
        "lending": ("lending_on", balance),
        "batch_groups": ("larger_batch", noise),
        "max_staleness": (
            "higher_limit",
            f"the trainer waits {signals.starved_share.mean:.0%} of the time while {lag}",
        ),
        "concurrency": ("higher_concurrency", f"{context}, and the latency curve favours larger batches"),
    }
    reasons = []
    for knob in for_a_fall:
        if target.get(knob) < now.get(knob):
            reasons.append(for_a_fall[knob])
        elif target.get(knob) > now.get(knob):
            reasons.append(for_a_rise[knob])
    main_reason, _ = reasons[0]
    clauses = dict.fromkeys(clause for _, clause in reasons)
    return main_reason, "; ".join(clauses)


def _lag_in_words(observation: Observation, signals: Signals) -> str:
    effects = []
    if signals.learning.ess.samples:
        effects.append(f"ESS {signals.learning.ess.mean:.3f}")
    if observation.trainer.kl is not None:
        effects.append(f"KL {observation.trainer.kl:.2g}")
    lag = f"lag is {observation.batch.staleness_mean:.1f}"
    return f"{lag} with {' and '.join(effects)}" if effects else lag


def noise_in_words(noise: Noise) -> str:
    if noise.is_lower_bound:
        return f"the gradient noise scale is at least {noise.low:,.0f} groups"
    return f"the gradient noise scale is {noise.groups:,.0f} groups (likely {noise.low:,.0f} to {noise.high:,.0f})"


def scoring_warning(observation: Observation, signals: Signals) -> str | None:
    """Name the reward workers if they are what the trainer waits for. No knob can speed them up."""
    busy = signals.scoring_share
    workers = observation.limits.reward_workers
    if busy.samples < SCORING_READINGS or busy.mean < SATURATED or signals.starved_share.mean < 1 - SATURATED:
        return None
    return (
        f"scoring limits the run: a group takes {signals.costs.scoring_s.mean:.2g} s to score, and the trainer waits "
        f"{signals.starved_share.mean:.0%} of the time. Raise reward.workers, which is {workers}"
    )


def environment_warning(policy: Policy, observation: Observation, signals: Signals) -> str | None:
    """Name the environment if the trainer waits for it, and the knob that would help is as high as it may go."""
    episodes = signals.episodes
    limits = observation.limits
    idle = signals.idle_share.mean
    if episodes.wait_s.samples < ENVIRONMENT_READINGS or idle < NOTABLE_SHARE or observation.episodes is None:
        return None
    waits = f"the environment limits the run: the trainer waits {idle:.0%} of the time"
    _, most = policy.episode_bounds(limits, observation.episodes)
    if observation.episodes >= most and episodes.limited_share.mean > NOTABLE_SHARE:
        at_the_jobs_limit = observation.episodes == limits.max_episodes
        key = "environment.max_episodes" if at_the_jobs_limit else "the policy's limit on episodes"
        each = f"each waits {episodes.wait_s.mean:.2g} s for its environment"
        return f"{waits}, with {observation.episodes} episodes in flight, and {each}. Raise {key}"
    longest_s = float(episodes.longest_waits_s[-observation.batch.groups :].max())
    at_ceiling = observation.knobs.max_staleness >= limits.staleness_ceiling
    if at_ceiling and longest_s > limits.staleness_ceiling * observation.interval_s / 2:
        return (
            f"{waits}, for episodes that wait up to {longest_s:.3g} s for their environment and reach the staleness "
            f"limit. Raise train.staleness_ceiling, which is {limits.staleness_ceiling}, or speed up the slowest calls"
        )
    return None
