"""Puts the measurements behind a change into words."""

from controller.knobs import Knob, Knobs
from controller.model.pipeline import predict
from controller.model.search import settings_of
from controller.observation import Observation
from controller.signals.estimates import Estimates, Signals


def explain(target: Knobs, seen: Observation, signals: Signals, estimates: Estimates) -> tuple[str, str]:
    """The reason code of the main change, and a message that gives the measurement behind each change."""
    now, work = seen.knobs, estimates.work
    today = predict(estimates.costs, work, seen.limits.slots, settings_of(now._replace(lending=0)))
    balance = f"a batch takes {today.sampler_s[0]:.3g} s to sample and {today.trainer_s[0]:.3g} s to train"
    noise = f"the gradient noise scale is {estimates.learning.noise_groups:.0f} groups"
    lag = f"lag is {seen.batch.staleness_mean:.1f}"
    ess = f" with ESS {signals.learning.ess.mean:.3f}" if signals.learning.ess.samples else ""
    waits = f"the trainer waits {signals.starved_share.mean:.0%} of the time while {lag}{ess}"
    context = f"contexts average {work.context_tokens:.0f} tokens"
    fewer_and_more: dict[Knob, tuple[tuple[str, str], tuple[str, str]]] = {
        "trainers": (("more_samplers", balance), ("more_trainers", balance)),
        "lending": (("lending_off", "lending costs more than it saves"), ("lending_on", balance)),
        "batch_groups": (("smaller_batch", noise), ("larger_batch", noise)),
        "max_staleness": (("lower_limit", f"{lag}{ess}, and a lower limit costs no speed"), ("higher_limit", waits)),
        "concurrency": (
            ("lower_concurrency", f"{context}, and more seats only add lag"),
            ("higher_concurrency", f"{context}, and the latency curve favours larger batches"),
        ),
    }
    changes = now.differences(target)
    reasons = [pair[changes[knob] > now.get(knob)] for knob, pair in fewer_and_more.items() if knob in changes]
    return reasons[0][0], "; ".join(dict.fromkeys(clause for _, clause in reasons))
