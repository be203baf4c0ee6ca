"""Chooses the knobs for the next step. The first of these that has an answer decides:

1. a reflex, which acts at once;
2. a hold, while a role move is under way;
3. the undoing of a change that surely lost;
4. a change in the number of slots;
5. the user's own logic, or else the planner.

From 3 on, each change must pass the gate. The planner and a resize for GPU-hours hold while a signal is missing.
"""

from dataclasses import replace

from controller.decision import Change, Decision
from controller.explain import reason_for
from controller.knobs import KNOBS, Knob, clamp
from controller.logic import BadLogic, Logic, proposal_of
from controller.model.search import Space, settings_of
from controller.observation import Observation
from controller.planner import plan
from controller.policy import Policy
from controller.reflexes import ess_is_low, reflex, scripted_sections
from controller.signals.estimates import Estimates
from controller.sizing import cheaper_size, enforced_size
from controller.space import Setback, bounded, clamped, rate_limited, without
from controller.state import State

Turn = tuple[Decision, State]


def choose_knobs(
    policy: Policy, observation: Observation, state: State, expected_ess: float, logic: Logic | None
) -> Turn:
    check, review = state.review.verdict(observation.step, policy.guards)
    decision, state = _choose(policy, observation, replace(state, review=review), expected_ess, logic)
    return replace(decision, check=check), state


def hold(reason: str, message: str, observation: Observation, state: State) -> Decision:
    knobs = observation.knobs
    return Decision(observation.step, reason, message, knobs, knobs, state.learning_rate_scale)


def _choose(policy: Policy, observation: Observation, state: State, expected_ess: float, logic: Logic | None) -> Turn:
    step = observation.step
    if sections := scripted_sections(policy, step, state.scripted_under):
        state = replace(state, scripted_under=state.scripted_under | sections)
    low_ess_steps = state.low_ess_steps + 1 if ess_is_low(policy, observation, expected_ess) else 0
    state = replace(state, low_ess_steps=low_ess_steps)
    if change := reflex(policy, observation, expected_ess, low_ess_steps, state.scripted_under):
        if change.reason == "ess_collapse":
            setback = Setback(step, "max_staleness", observation.batch.staleness_max - 1, direction=1)
            state = replace(state, review=state.review.with_setback(setback))
        return _act(change, observation, state)
    if observation.move_pending:
        return hold("move_in_progress", "a role move is under way", observation, state), state
    if change := enforced_size(policy, observation, state.sizing):
        return _act(change, observation, replace(state, sizing=replace(state.sizing, looked_at=step)))
    if change := _undo(policy, observation, state):
        change, state = state.weighed("undo", change, policy, observation)
        return _act_if_passed(change, observation, state)
    state = replace(state, gate=state.gate.closed("undo"))

    missing = state.signals.missing(step, policy.estimation, observation.outline)
    if missing:
        state = replace(state, gate=state.gate.closed("slots", "split", "settings"))
        if policy.logic:
            return _follow_logic(policy, observation, state, logic)
        return hold("missing_signals", f"no recent readings of {', '.join(missing)}", observation, state), state

    is_due = _plan_is_due(policy, observation, state)
    if not (is_due or policy.logic or _knobs_in(policy, "auto", "advise")):
        return hold("between_plans", "no new plan is due yet", observation, state), state
    estimates, state = _corrected_estimates(policy, observation, state)
    if is_due:
        lend_groups = observation.groups_in(policy.guards.payback_factor * estimates.costs.lend_s)
        state = replace(state, planned_at=step, min_lend_groups=lend_groups)
        change, state = _resize(policy, observation, estimates, state)
        if change and not change.is_blocked:
            return _act(change, observation, state)
    if policy.logic:
        return _follow_logic(policy, observation, state, logic)
    if not is_due:
        return hold("between_plans", "no new plan is due yet", observation, state), state
    if not _knobs_in(policy, "auto", "advise"):
        return hold("pinned", "the policy pins every knob", observation, state), state
    return _follow_planner(policy, observation, estimates, state)


def _corrected_estimates(policy: Policy, observation: Observation, state: State) -> tuple[Estimates, State]:
    """Compare this step's time with the model's, and return the estimates with all such corrections."""
    estimates = state.estimates(policy, observation)
    slots = observation.limits.slots
    is_first = observation.step == 1  # it also fills the pipeline
    if not is_first and state.review.is_settled(observation) and _knobs_in(policy, "auto", "advise"):
        modelled_s = estimates.modelled(slots, settings_of(observation.knobs)).step_s.item()
        state = replace(state, pace=state.pace.observe(observation, modelled_s, policy))
    return estimates.corrected(state.pace.correction(), slots, observation.knobs), state


def _plan_is_due(policy: Policy, observation: Observation, state: State) -> bool:
    """Plans are spaced out only to save time, so one is also made whenever it is likely to act."""
    every_steps = policy.planner.every_steps
    is_new = observation.step <= every_steps or state.review.changed_at >= state.planned_at
    return is_new or observation.step - state.planned_at >= every_steps or state.gate.falls_due(observation.time_s)


def _undo(policy: Policy, observation: Observation, state: State) -> Change | None:
    """Go back on a change that surely lost, as far as the policy lets the controller set its knobs."""
    now = observation.knobs
    losses = [each for each in state.review.setbacks if each.sure_gain > 0]
    if not losses:
        return None
    space = without(losses, bounded(policy, observation, _knobs_in(policy, "auto")))
    target = observation.limits.made_workable(clamped(now, space))
    if target == now:
        return None
    pause_s = state.signals.move_s(observation) if target.trainers != now.trainers else 0.0
    return Change(target, "undo", losses[-1].message, sure_gain=losses[-1].sure_gain, pause_s=pause_s)


def _resize(
    policy: Policy, observation: Observation, estimates: Estimates, state: State
) -> tuple[Change | None, State]:
    space = _space(policy, observation, estimates, state, "auto")
    change, sizing = cheaper_size(policy, observation, estimates, space, state.sizing)
    return replace(state, sizing=sizing).weighed_if_any("slots", change, policy, observation)


def _follow_planner(policy: Policy, observation: Observation, estimates: Estimates, state: State) -> Turn:
    step = observation.step
    if observation.moved or step - state.explored_at >= min(policy.estimation.max_age_steps, step / 2):
        state = replace(state, best=None, explored_at=step)
    space = _space(policy, observation, estimates, state, "auto")
    found = plan(policy, observation, estimates, space, state.gate, state.best)
    split, state = replace(state, best=found.best).weighed_if_any("split", found.split, policy, observation)
    settings, state = state.weighed_if_any("settings", found.settings, policy, observation)
    for change in (settings, split):  # what the free change shows may spare the run a move
        if change and not change.is_blocked:
            return _act(change, observation, state)
    if change := _advice(policy, observation, estimates, state) or split or settings:
        return _decision(change, observation, state), state
    return hold("at_best", "no other settings are predicted to do better", observation, state), state


def _advice(policy: Policy, observation: Observation, estimates: Estimates, state: State) -> Change | None:
    """The change that the planner would want if it could also move the knobs in `advise` mode."""
    advised = set(_knobs_in(policy, "advise"))
    if not advised:
        return None
    space = _space(policy, observation, estimates, state, "auto", "advise")
    in_one_go = policy.guards.model_copy(update={"max_change_factor": 1e6})
    found = plan(policy.model_copy(update={"guards": in_one_go}), observation, estimates, space, state.gate, start=None)
    for change in (found.split, found.settings):
        if change and advised.intersection(observation.knobs.differences(change.target)):
            return replace(change, guard="advise")
    return None


def _follow_logic(policy: Policy, observation: Observation, state: State, logic: Logic | None) -> Turn:
    signals = {name: each["value"] for name, each in state.signals.describe(observation.step).items()}
    if noise := state.signals.learning.noise_groups():
        signals["noise_scale_groups"] = noise
    idle = replace(state, gate=state.gate.closed("logic"))
    try:
        proposal, logic_state = proposal_of(logic, observation, signals)
    except BadLogic as error:
        decision = hold("logic_failed", f"the policy's logic failed: {error}", observation, state)
        if not state.logic_failure:
            decision = replace(decision, warning=f"the knobs hold, because {decision.message}")
        return decision, replace(idle, logic_failure=str(error))

    now = observation.knobs
    idle = replace(idle, logic_state=logic_state)
    if proposal.target == now:
        return hold("logic", "the policy's logic proposes no change", observation, state), idle
    change = _allowed_part(proposal, policy, observation, state)
    if change.target == now:
        return _decision(replace(change, guard=change.guard or "bounds"), observation, state), idle
    if change.target.trainers != now.trainers:
        change = replace(change, pause_s=state.signals.move_s(observation))
    change = replace(change, heading=reason_for(now, change.target))
    change, state = replace(state, logic_state=logic_state).weighed("logic", change, policy, observation)
    return _act_if_passed(change, observation, state)


def _allowed_part(proposal: Change, policy: Policy, observation: Observation, state: State) -> Change:
    """Cut the logic's proposal to what is allowed. The guard is the last that cut it."""
    space = bounded(policy, observation, _knobs_in(policy, "auto"))
    in_bounds = clamped(proposal.target, space)
    not_undone = clamped(in_bounds, without(state.review.setbacks, space))
    target = rate_limited(policy, observation, not_undone)
    guard = None
    if in_bounds != proposal.target:
        is_advice = any(policy.mode(knob) == "advise" for knob in observation.knobs.differences(proposal.target))
        guard = "advise" if is_advice else "bounds"
    if not_undone != in_bounds:
        guard = "undone_recently"
    if target != observation.limits.made_workable(not_undone):
        guard = "rate_limit"
    return replace(proposal, target=target, guard=guard, figures={"proposed": proposal.target._asdict()})


def _knobs_in(policy: Policy, *modes: str) -> list[Knob]:
    return [knob for knob in KNOBS if policy.mode(knob) in modes]


def _space(policy: Policy, observation: Observation, estimates: Estimates, state: State, *modes: str) -> Space:
    """The values that the planner may choose from now. A knob whose mode is not among `modes` keeps its value."""
    fixed = set(observation.lacking)
    if not estimates.noise_known and observation.knobs.batch_groups != 1:
        fixed.add("batch_groups")
    space = dict(bounded(policy, observation, [knob for knob in _knobs_in(policy, *modes) if knob not in fixed]))
    low, high = space["batch_groups"]
    space["batch_groups"] = clamp(2, low, high), high  # a batch of one group gives no reading of the noise
    if observation.step <= observation.knobs.max_staleness + 1:  # the first groups' longest may still be running
        for knob in ("max_staleness", "concurrency"):
            low, high = space[knob]
            space[knob] = clamp(observation.knobs.get(knob), low, high), high
    return without(state.review.setbacks, space)


def _act_if_passed(change: Change, observation: Observation, state: State) -> Turn:
    return (_decision(change, observation, state), state) if change.is_blocked else _act(change, observation, state)


def _act(change: Change, observation: Observation, state: State) -> Turn:
    gate = state.gate.after(change, observation)
    is_reviewed = change.reason == "logic" or change.predicted_gain is not None
    review = state.review.after_change(observation, change, is_reviewed)
    state = replace(state, gate=gate, review=review, best=None if change.slots else state.best)
    return replace(_decision(change, observation, state), after=change.target, slots=change.slots), state


def _decision(change: Change, observation: Observation, state: State) -> Decision:
    """The record of a change that is not made."""
    return replace(
        hold(change.reason, change.message, observation, state),
        predicted_gain=change.predicted_gain,
        guard=change.guard,
        inputs={"proposed": change.target._asdict(), **change.figures, **state.signals.describe(observation.step)},
    )
