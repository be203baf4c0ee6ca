"""Chooses the knobs for the next step. The first of these that has an answer decides:

1. a reflex, which acts at once;
2. a hold, while a role move is under way;
3. a change in the number of slots;
4. the undoing of a change that lost goodput;
5. the user's own logic, or else the planner, whose proposals a guard may block;
6. a probe, if the planner makes no change.

A resize for GPU-hours and the planner both hold while a signal is missing.
"""

import math
from dataclasses import replace

from controller import guards
from controller.decision import Decision, Proposal
from controller.explain import explain
from controller.knobs import KNOBS, Knob, Knobs, clamp, direction
from controller.logic import BadLogic, Logic, proposal_of
from controller.model.search import Space
from controller.observation import Observation
from controller.planner import Objectives, Plan, cautious_gain, plan
from controller.policy import Policy
from controller.probes import probe
from controller.reflexes import reflex, scripted_sections
from controller.review import Review
from controller.signals.estimates import Estimates
from controller.sizing import Resize, check_is_due, check_size, enforced_size
from controller.state import State

Turn = tuple[Decision, State]
Guarded = tuple[Proposal, str | None]
"""A proposal, and the code of the guard that blocks it, if one does."""


def choose_knobs(
    policy: Policy, observation: Observation, state: State, expected_ess: float, logic: Logic | None
) -> Turn:
    step = observation.step
    if sections := scripted_sections(policy, step, state.scripted_under):
        state = replace(state, scripted_under=state.scripted_under | sections)
    if proposal := reflex(policy, observation, expected_ess, state.scripted_under):
        if proposal.reason == "ess_collapse":
            state = replace(state, collapsed_at=step, collapsed_lag=observation.batch.staleness_max, review=Review())
        return _act(proposal, observation, state)
    if observation.move_pending:
        return hold("move_in_progress", "a role move is under way", observation, state), state
    if resize := enforced_size(policy, observation, state.sizing):
        state = replace(state, sizing=replace(state.sizing, looked_at=step))
        return _resize(resize, observation, state)

    missing = state.signals.missing(step, policy.estimation, observation.outline)
    if missing and policy.logic:
        return _follow_logic(policy, observation, state, logic, move_s=observation.interval_s)
    if missing:
        return hold("missing_signals", f"no recent readings of {', '.join(missing)}", observation, state), state

    if check_is_due(policy, observation, state.sizing):
        estimates = state.estimates(policy, observation)
        space = _space(policy, observation, estimates, state, "auto")
        resize, sizing = check_size(policy, observation, estimates, space, state.sizing)
        state = replace(state, sizing=sizing)
        if resize:
            return _resize(resize, observation, state)
    if not policy.logic and not _plan_is_due(policy, observation, state):
        return hold("between_plans", "no new plan is due yet", observation, state), state
    return _review_and_plan(policy, observation, state, logic)


def hold(reason: str, message: str, observation: Observation, state: State) -> Decision:
    knobs = observation.knobs
    return Decision(observation.step, reason, message, knobs, knobs, state.learning_rate_scale)


def _plan_is_due(policy: Policy, observation: Observation, state: State) -> bool:
    history = state.history
    if history.tuning or history.moving:  # a change is pending
        return True
    if history.changed_at >= state.planned_at:
        return True
    return observation.step - state.planned_at >= policy.planner.every_steps


def _review_and_plan(policy: Policy, observation: Observation, state: State, logic: Logic | None) -> Turn:
    estimates = state.estimates(policy, observation)
    payback_s = policy.lending.payback_factor * estimates.costs.lend_s
    lend_groups = payback_s * observation.batch.groups / max(observation.interval_s, 1e-9)
    check, undo, review = state.review.verdict(estimates.learning, policy.guards)
    state = replace(state, planned_at=observation.step, min_lend_groups=lend_groups, review=review)
    if undo:
        undo = replace(undo, target=_undo_target(policy, undo, observation))

    if undo and undo.target != observation.knobs:
        decision, state = _undo(undo, observation, state)
    elif policy.logic:
        decision, state = _follow_logic(policy, observation, state, logic, estimates.costs.move_s)
    elif all(policy.mode(knob) == "pinned" for knob in KNOBS):
        decision = hold("pinned", "the policy pins every knob", observation, state)
    else:
        decision, state = _follow_planner(policy, observation, estimates, state)
    return replace(decision, check=check), state


def _follow_logic(policy: Policy, observation: Observation, state: State, logic: Logic | None, move_s: float) -> Turn:
    """Put the proposal of the user's logic through the guards that the planner's would go through."""
    signals = {name: each["value"] for name, each in state.signals.describe(observation.step).items()}
    if noise := state.signals.learning.noise_groups():
        signals["noise_scale_groups"] = noise
    try:
        proposal, logic_state = proposal_of(logic, observation, signals)
    except BadLogic as error:
        return _logic_failed(error, observation, state)

    highest_limit = state.highest_staleness_limit(policy, observation)
    target, guard, history = guards.apply_all(policy, proposal, state.history, observation, move_s, highest_limit)
    state = replace(state, history=history, logic_state=logic_state)
    if proposal.target == observation.knobs:
        return hold("logic", "the policy's logic proposes no change", observation, state), state
    if target == observation.knobs:
        return _decision(proposal, observation.knobs, observation, state, guard), state
    # A change with no predicted gain would not be reviewed.
    allowed = replace(proposal, target=target, predicted_gain=proposal.predicted_gain or 0.0)
    decision, state = _act(allowed, observation, state, guard)
    return replace(decision, predicted_gain=proposal.predicted_gain), state


def _logic_failed(error: BadLogic, observation: Observation, state: State) -> Turn:
    decision = hold("logic_failed", f"the policy's logic failed: {error}", observation, state)
    if not state.logic_failure:
        decision = replace(decision, warning=f"the knobs hold, because {decision.message}")
    history = replace(state.history, tuning=None, moving=None)
    return decision, replace(state, logic_failure=str(error), history=history)


def _follow_planner(policy: Policy, observation: Observation, estimates: Estimates, state: State) -> Turn:
    space = _space(policy, observation, estimates, state, "auto")
    found, state = _plan(policy, observation, estimates, space, state)
    proposals, state = _guard(policy, found, observation, estimates, state)
    for proposal, guard in proposals:
        if guard is None:
            return _act_on_plan(policy, proposal, observation, estimates, space, state)
    if experiment := probe(policy, observation, space, state):
        return _act(experiment, observation, state)
    if advice := _advice(policy, observation, estimates, state):
        proposals.insert(0, (advice, "advise"))
    if not proposals:
        return hold("at_best", "no other settings are predicted to do better", observation, state), state
    proposal, guard = proposals[0]
    reason, message = explain(proposal.target, observation, state.signals, estimates)
    blocked = replace(proposal, reason=reason, message=message)
    return _decision(blocked, observation.knobs, observation, state, guard), state


def _space(policy: Policy, observation: Observation, estimates: Estimates, state: State, *modes: str) -> Space:
    """The values that the planner may choose from now. A knob whose mode is not among `modes` keeps its value."""
    now = observation.knobs
    fixed = set(observation.lacking)
    if not estimates.noise_known and now.batch_groups != 1:
        fixed.add("batch_groups")
    space: dict[Knob, tuple[int, int]] = {}
    for knob in KNOBS:
        if policy.mode(knob) in modes and knob not in fixed:
            space[knob] = policy.bounds(knob, observation.limits)
        else:
            space[knob] = now.get(knob), now.get(knob)
    low, high = space["batch_groups"]
    space["batch_groups"] = clamp(2, low, high), high  # a batch of one group gives no reading of the noise
    low, high = space["max_staleness"]
    space["max_staleness"] = low, clamp(state.highest_staleness_limit(policy, observation), low, high)
    return state.history.without_reversals(space, observation, policy.guards.undo_rest_steps, undone_only=True)


def _plan(
    policy: Policy, observation: Observation, estimates: Estimates, space: Space, state: State
) -> tuple[Plan, State]:
    """The best plan. It reverses a recent change only for an urgent gain over the best plan that doesn't."""
    step = observation.step
    explore_every = min(policy.planner.explore_every_steps, step / 2)
    if observation.moved or step - state.explored_at >= explore_every:
        state = replace(state, best=None, explored_at=step)
    objectives = Objectives(estimates, observation)
    found = plan(policy, observation, objectives, space, start=state.best)
    no_reversals = state.history.without_reversals(space, observation, policy.guards.reverse_after_steps)
    if not found.within(no_reversals):
        steady = plan(policy, observation, objectives, no_reversals, start=found.moving)
        is_urgent = 1 + found.moving_gain > (1 + steady.moving_gain) * (1 + policy.guards.urgent_gain)
        if not is_urgent:
            found = steady
    return found, replace(state, best=found.moving)


def _guard(
    policy: Policy, found: Plan, observation: Observation, estimates: Estimates, state: State
) -> tuple[list[Guarded], State]:
    """Pair each proposal with the guard that blocks it, or None. A role move comes before a change that needs none."""
    rules = policy.guards
    now = observation.knobs
    move_gain = found.gain_of_the_move
    tune_gain = found.staying_gain
    if found.staying.max_staleness < now.max_staleness and tune_gain > -policy.planner.staleness_tolerance / 2:
        tune_gain = max(tune_gain, rules.min_gain)  # a lower limit that costs no speed counts as a gain
    history = replace(
        state.history,
        moving=guards.continued(state.history.moving, found.moving, move_gain, rules.min_move_gain, observation),
        tuning=guards.continued(state.history.tuning, found.staying, tune_gain, rules.min_gain, observation),
    )
    proposals: list[Guarded] = []
    if found.moving.trainers != now.trainers and move_gain > 0:
        guard = guards.move_objection(rules, move_gain, history, observation, estimates.costs.move_s)
        proposals.append((Proposal(found.moving, predicted_gain=found.moving_gain), guard))
    else:
        history = replace(history, moving=None)
    if found.staying != now and tune_gain > 0:
        guard = guards.objection(rules, tune_gain, history.tuning, observation.step, history.changed_at)
        proposals.append((Proposal(found.staying, predicted_gain=found.staying_gain), guard))
    return proposals, replace(state, history=history)


def _act_on_plan(
    policy: Policy, proposal: Proposal, observation: Observation, estimates: Estimates, space: Space, state: State
) -> Turn:
    """Go as far toward the planner's proposal as one decision may."""
    limited = guards.rate_limited(policy.guards, observation.knobs, proposal.target)
    limited = observation.limits.made_workable(limited)
    guard = "rate_limit" if limited != proposal.target else None
    target = _with_room_for_backlog(limited, observation.knobs, space)
    gain = proposal.predicted_gain if target == proposal.target else cautious_gain(estimates, observation, target)
    reason, message = explain(target, observation, state.signals, estimates)
    return _act(Proposal(target, reason, message, gain), observation, state, guard)


def _with_room_for_backlog(target: Knobs, now: Knobs, space: Space) -> Knobs:
    """Raise the limit along with a much smaller batch. Else the groups in flight would fall due in oversized steps."""
    if target.batch_groups > now.batch_groups / 2:
        return target
    backlog_groups = now.batch_groups * min(now.max_staleness, 2)
    backlog_steps = math.ceil(backlog_groups / target.batch_groups)
    _, highest = space["max_staleness"]
    return target._replace(max_staleness=max(target.max_staleness, min(backlog_steps, highest)))


def _advice(policy: Policy, observation: Observation, estimates: Estimates, state: State) -> Proposal | None:
    """The change that the planner would make if it could also move the knobs in `advise` mode."""
    advised = {knob for knob in KNOBS if policy.mode(knob) == "advise"}
    if not advised:
        return None
    space = _space(policy, observation, estimates, state, "auto", "advise")
    found = plan(policy, observation, Objectives(estimates, observation), space, start=None)
    changes = observation.knobs.differences(found.moving)
    if found.moving_gain >= policy.guards.min_gain and advised.intersection(changes):
        return Proposal(found.moving, predicted_gain=found.moving_gain)
    return None


def _undo_target(policy: Policy, undo: Proposal, observation: Observation) -> Knobs:
    """The knobs from before the change, as far as the policy lets the controller set them."""
    earlier = {knob: undo.target.get(knob) for knob in KNOBS if policy.mode(knob) == "auto"}
    return policy.enforced(observation.knobs.changed(earlier), observation.limits)


def _undo(undo: Proposal, observation: Observation, state: State) -> Turn:
    undone_direction = direction(undo.target.trainers, observation.knobs.trainers)
    history = replace(state.history, undone_at=observation.step, undone_direction=undone_direction)
    return _act(undo, observation, replace(state, history=history))


def _resize(resize: Resize, observation: Observation, state: State) -> Turn:
    """The knobs suit another size, so the planner is free to correct them at once."""
    reason = "more_slots" if resize.slots > observation.limits.slots else "fewer_slots"
    decision, state = _act(Proposal(resize.knobs, reason, resize.message), observation, state)
    history = replace(state.history, last_changes={})
    return replace(decision, slots=resize.slots), replace(state, history=history, best=None)


def _act(proposal: Proposal, observation: Observation, state: State, guard: str | None = None) -> Turn:
    history = state.history.after_change(observation.step, observation.knobs, proposal.target)
    review = state.review.after_change(observation, proposal.predicted_gain)
    state = replace(state, history=history, review=review)
    return _decision(proposal, proposal.target, observation, state, guard), state


def _decision(proposal: Proposal, after: Knobs, observation: Observation, state: State, guard: str | None) -> Decision:
    return Decision(
        step=observation.step,
        reason=proposal.reason,
        message=proposal.message,
        before=observation.knobs,
        after=after,
        learning_rate_scale=state.learning_rate_scale,
        predicted_gain=proposal.predicted_gain,
        guard=guard,
        inputs={"proposed": proposal.target._asdict(), **state.signals.describe(observation.step)},
    )
