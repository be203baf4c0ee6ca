"""Loads a policy by its file or its shipped name, and follows edits to it."""

import math
from collections.abc import Callable, Iterator
from itertools import combinations
from pathlib import Path

from controller.knobs import KNOBS, Knob, Limits
from controller.policy import KnobPolicy, Policy
from trimtab.config.settings import absolute_path, load_settings
from trimtab.config.shipped import file_or_shipped
from trimtab.config.user_code.logic import load_logic
from trimtab.errors import InputError

NUMERIC_KNOBS: list[Knob] = [knob for knob in KNOBS if knob != "lending"]


def load_policy(given: str) -> Policy:
    """Read a policy, and make the path of its logic absolute."""
    path = file_or_shipped(given, "policies")
    policy = load_settings(Policy, path)
    file, colon, name = (policy.logic or "").rpartition(":")
    if not colon:
        return policy
    return policy.model_copy(update={"logic": f"{absolute_path(file, path.parent)}:{name}"})


def check_policy(policy: Policy, limits: Limits, allow_contradictions: bool = False) -> None:
    """Refuse values that the job or the policy's other keys don't allow, so that no run quietly uses others."""
    asked = [(f"{knob}.value", knob, getattr(policy, knob).value) for knob in NUMERIC_KNOBS]
    for move in policy.script:
        asked += [(f"script, at step {move.step}, {knob}", knob, value) for knob, value in move.values.items()]
    for key, knob, value in asked:
        lowest, highest = limits.bounds(knob)
        if value is not None and not lowest <= value <= highest:
            raise InputError(f"the policy's {key} is {value}, but this job allows {lowest} to {highest}")
    episodes = policy.episodes.value
    if limits.max_episodes and episodes not in (None, *policy.episode_bounds(limits)):
        allowed = f"{limits.group_size} to {limits.max_episodes}"
        raise InputError(f"the policy's episodes.value is {episodes}, outside its own bounds or this job's ({allowed})")
    if policy.logic:
        load_logic(policy.logic)
    found = list(contradictions(policy, limits))
    if found and not allow_contradictions:
        raise InputError(f"the policy contradicts itself: {'; '.join(found)}")


def contradictions(policy: Policy, limits: Limits) -> Iterator[str]:
    """Yield each pair of keys that can't both be obeyed. They aren't schema errors, so that stored policies open."""
    for knob in NUMERIC_KNOBS:
        own: KnobPolicy = getattr(policy, knob)
        for key, value in _values_given(policy, knob):
            if own.min is not None and value < own.min:
                yield f"{key} is {value}, below {knob}.min ({own.min})"
            if own.max is not None and value > own.max:
                yield f"{key} is {value}, above {knob}.max ({own.max})"
    yield from _about_lending(policy, limits)
    if policy.batching.at_update == "restart" and not policy.batching.pool_batches:
        yield 'batching.at_update is "restart", which needs a pool, but batching.pool_batches is 0'
    for first, second in combinations(policy.script, 2):
        if first.step != second.step:
            continue
        for knob, value in first.values.items():
            other = second.values.get(knob, value)
            if other != value:
                yield f"the script sets {knob} to both {value} and {other} at step {first.step}"


def policy_warnings(policy: Policy, limits: Limits) -> Iterator[str]:
    """Yield a sentence for each key that a run goes on without obeying."""
    if policy.retired_note:
        yield policy.retired_note
    yield from (f"The policy contradicts itself: {each}." for each in contradictions(policy, limits))
    for knob in NUMERIC_KNOBS:
        pinned = getattr(policy, knob).value
        steps = [move.step for move in policy.script if move.values.get(knob, pinned) != pinned]
        if pinned is not None and steps:
            yield f"The policy pins {knob} to {pinned}, but from step {min(steps)} on its script overrides that."
    staleness = policy.max_staleness.value or policy.max_staleness.min
    if policy.batching.restarts and staleness:
        yield f'The policy\'s max_staleness of {staleness} has no effect, because batching.at_update is "restart".'


def starting_values(policy: Policy, learning_rate: float, max_learning_rate: float | None = None) -> str | None:
    """A sentence that tells which of the job's starting values the policy replaces, if any."""
    values = [f"{knob} {value}" for knob, value in policy.start.knobs.items()]
    if scale := policy.start.rate_scale:
        rate = min(scale * learning_rate, max_learning_rate or math.inf)
        values.append(f"a learning rate of {rate:.3g}")
    return f"In place of the job's values, the policy starts with {', '.join(values)}." if values else None


def _values_given(policy: Policy, knob: Knob) -> list[tuple[str, int]]:
    given = [(f"{knob}.value", getattr(policy, knob).value)]
    given += [(f"the script's {knob} at step {move.step}", move.values.get(knob)) for move in policy.script]
    return [(key, value) for key, value in given if value is not None]


def _about_lending(policy: Policy, limits: Limits) -> Iterator[str]:
    lending = policy.lending
    trainers = policy.trainers
    slots = limits.slots
    if lending.use == "always":
        for key, value in [*_values_given(policy, "trainers"), ("trainers.max", trainers.max or slots)]:
            if value < slots:
                yield f'lending.use is "always", which makes all {slots} slots train, but {key} is {value}'
    if slots > limits.min_trainers:  # on fewer slots, lending is the only way to run at all
        if lending.mode == "pinned" and lending.use == "never" and (trainers.value or trainers.min) == slots:
            yield f'trainers is set to all {slots} slots and lending.use is "never", so nothing would sample'
        for move in policy.script:
            if move.trainers == slots and move.lending is False:
                yield f"at step {move.step} the script has all {slots} slots train without lending, so none samples"


class PolicyFile:
    """A live run's `policy.toml`, which the user may edit. A broken edit is reported once, and changes nothing."""

    def __init__(self, path: Path, policy: Policy, limits: Limits, say: Callable[[str], None]) -> None:
        self._path = path
        self.policy = policy
        self.limits = limits
        self._say = say
        self._content = _read(path)
        self._job = _read(path.with_name("job.toml"))
        self.edited = False

    def current(self) -> Policy:
        """Return the policy for the next decision, after taking in any edit."""
        if (job := _read(self._path.with_name("job.toml"))) and job != self._job:
            self._job = job
            self._say(
                "warning: an edit of the run's job.toml has no effect while it goes. Edit its policy.toml, where "
                "learning_rate.value sets the rate, or stop the run and --resume it"
            )
        content = _read(self._path)
        if content == self._content or not content:  # an editor may be halfway through saving
            return self.policy
        self._content = content
        try:
            edited = load_policy(str(self._path))
            check_policy(edited, self.limits)
        except InputError as error:
            self._say(f"warning: the edit of the policy is ignored, and the old one stays: {error}")
            return self.policy
        self.policy = edited
        self.edited = True
        self._say("The edited policy is now in force.")
        return edited


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError:
        return b""
