"""Puts the measurements behind a change into words."""

from controller.knobs import Knob, Knobs
from controller.model.search import settings_of
from controller.observation import Observation
from controller.policy import Policy
from controller.signals.estimates import Estimates, Signals
from controller.signals.health import Health
from controller.signals.learning import Noise

SATURATED, SCORING_READINGS = 0.85, 4
"""Reward workers limit a run once they have been busy for this share of the time, over this many steps."""
ENVIRONMENT_READINGS, NOTABLE_SHARE = 12, 0.2


def explain(target: Knobs, observation: Observation, signals: Signals, estimates: Estimates) -> tuple[str, str]:
    """The reason code of the main change, and a message that gives the measurement behind each change."""
    now, work = observation.knobs, estimates.work
    today = estimates.predict(observation.limits.slots, settings_of(now._replace(lending=0)))
    balance = f"a batch takes {today.sampler_s[0]:.3g} s to sample and {today.trainer_s[0]:.3g} s to train"
    noise = noise_in_words(estimates.noise) if estimates.noise else "one group gives no reading of the noise"
    lag = f"lag is {observation.batch.staleness_mean:.1f}"
    ess = f" with ESS {signals.learning.ess.mean:.3f}" if signals.learning.ess.samples else ""
    if observation.trainer.kl is not None:
        ess += f"{' and' if ess else ' with'} KL {observation.trainer.kl:.2g}"
    cheaper = (
        "less drift is worth more than the speed" if estimates.learning.drift_cost else "a lower limit costs no speed"
    )
    waits = f"the trainer waits {signals.starved_share.mean:.0%} of the time while {lag}{ess}"
    context = f"contexts average {work.context_tokens:.0f} tokens"
    fewer_and_more: dict[Knob, tuple[tuple[str, str], tuple[str, str]]] = {
        "trainers": (("more_samplers", balance), ("more_trainers", balance)),
        "lending": (("lending_off", "lending costs more than it saves"), ("lending_on", balance)),
        "batch_groups": (("smaller_batch", noise), ("larger_batch", noise)),
        "max_staleness": (("lower_limit", f"{lag}{ess}, and {cheaper}"), ("higher_limit", waits)),
        "concurrency": (
            ("lower_concurrency", f"{context}, and more seats only add lag"),
            ("higher_concurrency", f"{context}, and the latency curve favours larger batches"),
        ),
    }
    changes = now.differences(target)
    reasons = [pair[changes[knob] > now.get(knob)] for knob, pair in fewer_and_more.items() if knob in changes]
    return reasons[0][0], "; ".join(dict.fromkeys(clause for _, clause in reasons))


def noise_in_words(noise: Noise) -> str:
    if noise.is_lower_bound:
        return f"the gradient noise scale is at least {noise.low:,.0f} groups"
    return f"the gradient noise scale is {noise.groups:,.0f} groups (likely {noise.low:,.0f} to {noise.high:,.0f})"


def collapse_warning(observation: Observation, health: Health) -> str:
    return (
        f"training has collapsed by step {observation.step}: {health.collapse}. It was last healthy at step "
        f"{health.healthy_step}. The usual cause is too high a learning rate; docs/learning.md says how to go back"
    )


def rollback_warning(observation: Observation, health: Health, rate_cap: float) -> str:
    return (
        f"training has collapsed by step {observation.step}: {health.collapse}. The run goes back to a state from step "
        f"{health.healthy_step} or before, and keeps the learning rate below {rate_cap:.2g} times the job's"
    )


def scoring_warning(observation: Observation, signals: Signals) -> str | None:
    """Name the reward workers if they are what the trainer waits for. No knob can speed them up."""
    busy, workers = signals.scoring_share, observation.limits.reward_workers
    if busy.samples < SCORING_READINGS or busy.mean < SATURATED or signals.starved_share.mean < 1 - SATURATED:
        return None
    return (
        f"scoring limits the run: a group takes {signals.costs.scoring_s.mean:.2g} s to score, and the trainer waits "
        f"{signals.starved_share.mean:.0%} of the time. Raise reward.workers, which is {workers}"
    )


def environment_warning(policy: Policy, observation: Observation, signals: Signals) -> str | None:
    """Name the environment if the trainer waits for it, and the knob that would help is as high as it may go."""
    episodes, limits, idle = signals.episodes, observation.limits, signals.idle_share.mean
    if episodes.wait_s.samples < ENVIRONMENT_READINGS or idle < NOTABLE_SHARE or observation.episodes is None:
        return None
    waits = f"the environment limits the run: the trainer waits {idle:.0%} of the time"
    at_most = observation.episodes >= policy.episode_bounds(limits, observation.episodes)[1]
    if at_most and episodes.limited_share.mean > NOTABLE_SHARE:
        key = (
            "environment.max_episodes"
            if observation.episodes == limits.max_episodes
            else "the policy's limit on episodes"
        )
        each = f"each waits {episodes.wait_s.mean:.2g} s for its environment"
        return f"{waits}, with {observation.episodes} episodes in flight, and {each}. Raise {key}"
    longest_s = float(episodes.longest_waits_s[-observation.batch.groups :].max())
    if (
        observation.knobs.max_staleness >= limits.staleness_ceiling
        and longest_s > limits.staleness_ceiling * observation.interval_s / 2
    ):
        return (
            f"{waits}, for episodes that wait up to {longest_s:.3g} s for their environment and reach the staleness "
            f"limit. Raise train.staleness_ceiling, which is {limits.staleness_ceiling}, or speed up the slowest calls"
        )
    return None
