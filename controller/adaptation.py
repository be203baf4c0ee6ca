"""Fits what a policy has learned to the run at hand, whose model, hardware, size or learning rate may differ."""

import math
from typing import Any

from controller.knobs import Limits, clamp
from controller.learned import HIGHEST_SCALE, LOWEST_SCALE, Learned
from controller.model.goodput import ideal_rate_scale
from controller.policy import Policy
from controller.setting import Setting

OF_THE_HARDWARE = ("start.concurrency", "start.lending", "learned.costs")
OF_THE_MODEL = ("start.rate_scale", "start.batch_groups", "learned.noise_groups", *OF_THE_HARDWARE)
TUNED_FOR_THE_MODEL = ("learning_rate.kl_budget", "planner.bias_per_lag", "planner.bias_per_kl")
"""These have defaults, so they count as learned only if `learned.sources` names them."""


def adapted(policy: Policy, here: Setting, limits: Limits | None) -> tuple[Policy, list[str]]:
    """Return the policy for this run, and a sentence for each change. Adapting again changes nothing."""
    notes: list[str] = []
    if learned := policy.learned:
        if not learned.has_model_of(here):
            tuned = [key for key in TUNED_FOR_THE_MODEL if key in learned.sources]
            policy = _without(policy, [*OF_THE_MODEL, *tuned], _model(learned), _model(here), notes)
        elif not learned.has_hardware_of(here):
            policy = _without(policy, list(OF_THE_HARDWARE), learned.hardware, here.hardware, notes)
        if learned.slots != here.slots:
            policy = _resized(policy, learned.slots, here.slots, notes)
    if limits:
        policy = _within_limits(policy, limits, notes)
    if policy.learned:
        policy = _rebased(policy, policy.learned, here, notes)
    return policy, notes


def _model(setting: Setting) -> str:
    return f"{setting.model} ({setting.architecture})" if setting.architecture else setting.model


def _without(policy: Policy, keys: list[str], there: str | None, here: str | None, notes: list[str]) -> Policy:
    defaults = Policy()
    gone = {key: defaults.get(key) for key in keys if policy.get(key) != defaults.get(key)}
    if not gone:
        return policy
    notes.append(f"The policy was learned on {there}, and this run has {here}, so it leaves out {', '.join(gone)}.")
    sources = {key: source for key, source in policy.get("learned.sources").items() if key not in gone}
    return policy.changed(gone | {"learned.sources": sources})


def _resized(policy: Policy, before: int, now: int, notes: list[str]) -> Policy:
    """The trainer keeps its share of the slots. With a fixed cost a step, the best batch goes as their root."""
    start = policy.start
    changes: dict[str, Any] = {}
    if start.trainers:
        most = now if start.trainers >= before else now - 1
        changes["start.trainers"] = max(1, min(round(start.trainers * now / before), most))
    if start.batch_groups:
        changes["start.batch_groups"] = clamp(round(start.batch_groups * math.sqrt(now / before)), 2, 2**20)
    moved = [f"{key} goes from {policy.get(key)} to {to}" for key, to in changes.items() if to != policy.get(key)]
    if moved:
        notes.append(f"The policy was learned on {before} slots, and this run has {now}, so {' and '.join(moved)}.")
    return policy.changed(changes)


def _within_limits(policy: Policy, limits: Limits, notes: list[str]) -> Policy:
    changes = {}
    for knob, value in policy.start.knobs.items():
        allowed = clamp(value, *limits.bounds(knob))
        if allowed != value:
            changes[f"start.{knob}"] = allowed
            notes.append(f"The policy's start.{knob} is {value}, but this job's limits make it {allowed}.")
    return policy.changed(changes)


def _rebased(policy: Policy, learned: Learned, here: Setting, notes: list[str]) -> Policy:
    """Restate the learned rate as a multiple of this job's. Else copying it into the job would scale it twice."""
    batch = policy.start.batch_groups or here.batch_groups
    scale = policy.start.rate_scale
    if scale is not None:
        rate = scale * learned.learning_rate
        if learned.learning_rate != here.learning_rate:
            notes.append(
                f"The job's learning rate has changed from {learned.learning_rate:g} to {here.learning_rate:g}, but "
                f"the policy keeps the {rate:.3g} that it learned; remove its start.rate_scale to use the job's."
            )
            scale = rate / here.learning_rate
        if policy.learning_rate.follow_batch:  # without a noise scale, nothing supports a rise
            new_batch = batch if learned.noise_groups else min(batch, learned.batch_groups)
            scale *= ideal_rate_scale(learned.noise_groups or new_batch, learned.batch_groups, float(new_batch))
        if learned.highest_rate and scale * here.learning_rate > max(rate, learned.highest_rate):
            scale = max(rate, learned.highest_rate) / here.learning_rate
        scale = clamp(scale, LOWEST_SCALE, HIGHEST_SCALE)
    moved = learned.moved_to(here.model_copy(update={"batch_groups": batch}))
    return policy.changed({"start.rate_scale": scale}).model_copy(update={"learned": moved})
