"""Puts the measurements behind a change into words."""

from dataclasses import replace

from controller.decision import Change
from controller.knobs import Knob, Knobs
from controller.model.search import settings_of
from controller.observation import Observation
from controller.policy import Policy
from controller.signals.estimates import Estimates, Signals
from controller.signals.learning import Noise

SATURATED = 0.85
"""Reward workers limit a run once they are busy for this share of the time, and the trainer once it is not."""

REASONS: dict[Knob, tuple[str, str]] = {
    "trainers": ("more_samplers", "more_trainers"),
    "lending": ("lending_off", "lending_on"),
    "batch_groups": ("smaller_batch", "larger_batch"),
    "max_staleness": ("lower_limit", "higher_limit"),
    "concurrency": ("lower_concurrency", "higher_concurrency"),
}
"""The reason codes for a fall and for a rise of each knob. The knobs are in order of importance."""


def reason_for(now: Knobs, target: Knobs) -> str:
    knob = _main_knob(now, target)
    return REASONS[knob][target.get(knob) > now.get(knob)]


def explained(change: Change, observation: Observation, estimates: Estimates) -> Change:
    """Add the comparison that decided a planned change: what is predicted for the old knobs and for the new."""
    now = observation.knobs
    target = change.target
    both = settings_of(now, target)
    prediction = estimates.predict(observation.limits.slots, both)
    old_s, new_s = prediction.step_s.tolist()
    old_lag, new_lag = prediction.lag.tolist()
    likely_noise = estimates.noise_scales[0]
    progress = estimates.learning.progress_at(likely_noise, both.batch_groups, prediction.lag)
    old_progress, new_progress = progress.tolist()
    teaches = new_progress / old_progress
    gain = teaches * old_s / new_s - 1

    knob = _main_knob(now, target)
    old, new = _in_words(knob, now.get(knob), target.get(knob))
    if len(now.differences(target)) > 1:
        new += " and the other changes"
    message = f"a step takes {old_s:.3g} s {old} and should take {new_s:.3g} s {new}"
    if target.batch_groups != now.batch_groups:
        noise = noise_in_words(estimates.noise) if estimates.noise else "one group gives no reading of the noise"
        message += f", and teach {teaches:.2f} times as much, as {noise}"
    elif f"{teaches:.2f}" != "1.00":
        message += f", and teach {teaches:.2f} times as much at a lag of {new_lag:.1f}, not {old_lag:.1f}"
    elif knob == "max_staleness" and target.max_staleness < now.max_staleness:
        message += ", so the higher limit buys nothing"

    predicted = {
        "before": {"step_s": old_s, "lag": old_lag, "progress": old_progress},
        "after": {"step_s": new_s, "lag": new_lag, "progress": new_progress},
    }
    reason = reason_for(now, target)
    return replace(change, reason=reason, message=message, predicted_gain=gain, figures={"predicted": predicted})


def _main_knob(now: Knobs, target: Knobs) -> Knob:
    return next(knob for knob in REASONS if target.get(knob) != now.get(knob))


def _in_words(knob: Knob, old: int, new: int) -> tuple[str, str]:
    if knob == "lending":
        return ("with lending", "without it") if old else ("without lending", "with it")
    if knob == "max_staleness":
        return f"at a limit of {old}", f"at {new}"
    unit = {"trainers": "trainer", "batch_groups": "group", "concurrency": "seat"}[knob]
    return f"with {old} {unit}{'' if old == 1 else 's'}", f"with {new}"


def noise_in_words(noise: Noise) -> str:
    if noise.is_lower_bound:
        return f"the gradient noise scale is at least {noise.low:,.0f} groups"
    return f"the gradient noise scale is {noise.groups:,.0f} groups (likely {noise.low:,.0f} to {noise.high:,.0f})"


def scoring_warning(policy: Policy, observation: Observation, signals: Signals) -> str | None:
    """Name the reward workers if they are what the trainer waits for. No knob can speed them up."""
    busy = signals.scoring_share
    workers = observation.limits.reward_workers
    if busy.samples < policy.guards.verify_steps or busy.mean < SATURATED or signals.starved_share.mean < 1 - SATURATED:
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
    if episodes.wait_s.samples < policy.guards.verify_steps or idle < 1 - SATURATED or observation.episodes is None:
        return None
    waits = f"the environment limits the run: the trainer waits {idle:.0%} of the time"
    _, most = policy.episode_bounds(limits, observation.episodes)
    if observation.episodes >= most and episodes.limited_share.mean > 1 - SATURATED:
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
