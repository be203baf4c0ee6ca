"""One turn of the controller: update the signals, plan, and apply a proposal unless a guard blocks it."""

import math
from dataclasses import replace
from typing import Any

from controller import guards
from controller.decision import Decision, Proposal, RateChange
from controller.episodes import set_episodes
from controller.explain import collapse_warning, environment_warning, explain, rollback_warning, scoring_warning
from controller.knobs import KNOBS, Knob, Knobs
from controller.logic import BadLogic, Logic, proposal_of
from controller.model.search import Space
from controller.observation import Observation
from controller.planner import Plan, free_space, plan, sure_gain
from controller.policy import Policy
from controller.probes import probe_batch, probe_concurrency
from controller.rate import after_collapse, set_rate
from controller.reflexes import reflex, scripted_sections
from controller.review import Review
from controller.signals.estimates import Estimates
from controller.sizing import Resize, enforced_size, is_due, look
from controller.state import State

Turn = tuple[Decision, State]


def decide(policy: Policy, seen: Observation, state: State, logic: Logic | None = None) -> Turn:
    """Choose the knobs for the next step from this step's observation. Pass the returned state to the next call.

    `logic` is an object of the class that the policy names, if it names one.
    """
    observation = seen
    used_scale = state.learning_rate_scale * observation.schedule_scale
    expected_ess = state.signals.learning.expected_ess(observation.batch.staleness_mean * used_scale)
    before, signals = state.signals, state.signals.observe(observation, policy.estimation, used_scale)
    state = replace(state, signals=signals, review=state.review.after_step(observation, policy.guards))
    if signals.health.collapse and state.rollbacks < policy.collapse.max_rollbacks:
        return _roll_back(observation, state)
    decision, state = _set_knobs(policy, observation, state, expected_ess, logic)
    rate_change, state = set_rate(policy, observation, decision.after.batch_groups, state)
    collapsed = signals.health.collapse and not before.health.collapse
    warning = collapse_warning(observation, signals.health) if collapsed else decision.warning
    if not (warning or state.warned_of_scoring) and (warning := scoring_warning(observation, signals)):
        state = replace(state, warned_of_scoring=True)
    if not (warning or state.warned_of_environment) and (warning := environment_warning(policy, observation, signals)):
        state = replace(state, warned_of_environment=True)
    if observation.only_advises:
        decision, state = _advise_rate(decision, rate_change), replace(state, learning_rate_scale=1.0)
        rate_change = None
    if rate_change and decision.after == decision.before and not decision.slots and decision.guard != "advise":
        reason = "higher_rate" if rate_change.after > rate_change.before else "lower_rate"
        gain, message = rate_change.predicted_gain, rate_change.message
        decision = replace(decision, reason=reason, message=message, predicted_gain=gain, guard=None)
    if observation.lacking and decision.after == decision.before:
        decision = _with_what_is_lacking(policy, observation, decision)
    scale = state.learning_rate_scale
    decision = replace(decision, learning_rate_scale=scale, rate_change=rate_change, warning=warning)
    return _with_episodes(policy, observation, decision, state)


def _advise_rate(decision: Decision, change: RateChange | None) -> Decision:
    if not change:
        return decision
    advised = decision.guard == "advise"
    proposed = (decision.inputs["proposed"] if advised else decision.after._asdict()) | {
        "learning_rate_scale": change.after
    }
    reason = decision.reason if advised else "higher_rate" if change.after > 1 else "lower_rate"
    message = f"{decision.message}; {change.message}" if advised else change.message
    return replace(
        decision, reason=reason, message=message, guard="advise", inputs={**decision.inputs, "proposed": proposed}
    )


def _with_what_is_lacking(policy: Policy, observation: Observation, decision: Decision) -> Decision:
    needs = "; ".join(
        f"{name} holds, as it needs {' and '.join(signals)}" for name, signals in observation.lacking.items()
    )
    all_lack = all(knob in observation.lacking or policy.mode(knob) == "pinned" for knob in KNOBS)
    if all_lack and decision.reason in ("at_best", "between_plans", "missing_signals", "pinned"):
        return replace(decision, reason="missing_signals", message=needs)
    return replace(decision, message=f"{decision.message}; {needs}")


def _with_episodes(policy: Policy, observation: Observation, decision: Decision, state: State) -> Turn:
    """Add the limit on episodes in flight to a decision. Advice on it is given only if nothing else changes."""
    change, state = set_episodes(policy, observation, decision.after, state)
    applied = state.episodes != observation.episodes
    if change and decision.after == decision.before and not (decision.rate_change or decision.slots):
        inputs = {"proposed": decision.after._asdict() | {"episodes": change.after}}
        words: dict[str, Any] = {"reason": change.reason, "message": change.message, "predicted_gain": None}
        decision = replace(decision, **words, guard=None if applied else "advise", inputs=inputs)
    elif change and applied:
        decision = replace(decision, message=f"{decision.message}; {change.message}")
    return replace(decision, episodes=state.episodes if observation.episodes else None), state


def _roll_back(observation: Observation, state: State) -> Turn:
    health, later = state.signals.health, after_collapse(state)
    decision, _ = _hold("roll_back", str(health.collapse), observation, later)
    rate_change = RateChange(state.learning_rate_scale, later.learning_rate_scale, "the run collapsed")
    warning = rollback_warning(observation, health, later.rate_cap or 1.0)
    return replace(decision, rate_change=rate_change, warning=warning, roll_back_to=health.healthy_step), later


def _set_knobs(
    policy: Policy, observation: Observation, state: State, expected_ess: float, logic: Logic | None
) -> Turn:
    if sections := scripted_sections(policy, observation.step, state.scripted_under):
        state = replace(state, scripted_under=state.scripted_under | sections)
    if proposal := reflex(policy, observation, expected_ess, state.scripted_under):
        if proposal.reason == "ess_collapse":
            state = replace(
                state, collapsed_at=observation.step, collapsed_lag=observation.batch.staleness_max, review=Review()
            )
        return _act(policy, proposal, observation, state)
    if observation.move_pending:
        return _hold("move_in_progress", "a role move is under way", observation, state)
    rested = (
        observation.step - state.sizing.looked_at >= policy.objective.every_steps
    )  # a cluster may be slow to give slots
    if (resize := enforced_size(policy, observation)) and (rested or resize.slots < observation.limits.slots):
        return _resize(
            policy, resize, observation, replace(state, sizing=replace(state.sizing, looked_at=observation.step))
        )
    missing = state.signals.missing(observation.step, policy.estimation, observation.outline)
    if missing and policy.logic:
        return _follow_logic(policy, observation, state, logic, observation.interval_s)
    if missing:
        return _hold("missing_signals", f"no recent readings of {', '.join(missing)}", observation, state)
    if is_due(policy, observation, state.sizing):
        estimates = state.estimates(policy, observation)
        resize, sizing = look(
            policy, observation, estimates, _space(policy, observation, estimates, state, "auto"), state.sizing
        )
        state = replace(state, sizing=sizing)
        if resize:
            return _resize(policy, resize, observation, state)
    if not (policy.logic or _plan_is_due(policy, observation, state)):
        return _hold("between_plans", "no new plan is due yet", observation, state)

    estimates = state.estimates(policy, observation)
    payback_s = policy.lending.payback_factor * estimates.costs.lend_s
    lend_groups = payback_s * observation.batch.groups / max(observation.interval_s, 1e-9)
    state = replace(state, planned_at=observation.step, min_lend_groups=lend_groups)
    check, undo, review = state.review.verdict(estimates.learning, policy.guards)
    state = replace(state, review=review)
    if undo and (back := _way_back(policy, undo, observation)) != observation.knobs:
        decision, state = _undo(policy, replace(undo, target=back), observation, state)
    elif policy.logic:
        decision, state = _follow_logic(policy, observation, state, logic, estimates.costs.move_s)
    elif all(policy.mode(knob) == "pinned" for knob in KNOBS):
        decision, state = _hold("pinned", "the policy pins every knob", observation, state)
    else:
        decision, state = _plan(policy, observation, estimates, state)
    return replace(decision, check=check), state


def _follow_logic(policy: Policy, observation: Observation, state: State, logic: Logic | None, move_s: float) -> Turn:
    """Put the proposal of the user's logic through the guards that the planner's would go through."""
    signals = {name: each["value"] for name, each in state.signals.describe(observation.step).items()}
    noise = state.signals.learning.noise_groups()
    try:
        proposal, stored = proposal_of(logic, observation, signals | ({"noise_scale_groups": noise} if noise else {}))
    except BadLogic as error:
        decision, _ = _hold("logic_failed", f"the policy's logic failed: {error}", observation, state)
        warning = None if state.logic_failure else f"the knobs hold, because {decision.message}"
        history = replace(state.history, tuning=None, moving=None)
        return replace(decision, warning=warning), replace(state, logic_failure=str(error), history=history)
    target, guard, history = guards.vetted(
        policy, proposal, state.history, observation, move_s, state.collapsed_limit(policy, observation)
    )
    state = replace(state, history=history, logic_state=stored)
    if proposal.target == observation.knobs:
        return _hold("logic", "the policy's logic proposes no change", observation, state)
    if target == observation.knobs:
        return _decision(proposal, observation.knobs, observation, state, guard), state
    decision, state = _act(
        policy,
        replace(proposal, target=target, predicted_gain=proposal.predicted_gain or 0.0),
        observation,
        state,
        guard,
    )
    return replace(decision, predicted_gain=proposal.predicted_gain), state


def _plan_is_due(policy: Policy, observation: Observation, state: State) -> bool:
    history = state.history
    change_pending = history.tuning or history.moving or history.changed_at >= state.planned_at
    return bool(change_pending) or observation.step - state.planned_at >= policy.planner.every_steps


def _plan(policy: Policy, observation: Observation, estimates: Estimates, state: State) -> Turn:
    explore = (
        observation.step - state.explored_at >= min(policy.planner.explore_every_steps, observation.step / 2)
        or observation.moved
    )
    start = None if explore else state.best
    space = _space(policy, observation, estimates, state, "auto")
    found = plan(policy, observation, estimates, space, start)
    if not found.within(
        onward := state.history.without_reversals(space, observation, policy.guards.reverse_after_steps)
    ):
        steady = plan(policy, observation, estimates, onward, found.moving)
        found = found if 1 + found.moving_gain > (1 + steady.moving_gain) * (1 + policy.guards.urgent_gain) else steady
    state = replace(state, best=found.moving, explored_at=observation.step if explore else state.explored_at)
    verdicts, state = _guard(policy, found, observation, state, estimates)
    for proposal, guard in verdicts:
        if guard is None:
            limited = observation.limits.made_workable(
                guards.rate_limited(policy.guards, observation.knobs, proposal.target)
            )
            target = _with_room_for_backlog(limited, observation, space)
            gain = proposal.predicted_gain if target == proposal.target else sure_gain(estimates, observation, target)
            reason, message = explain(target, observation, state.signals, estimates)
            guard = "rate_limit" if limited != proposal.target else None
            return _act(policy, Proposal(target, reason, message, gain), observation, state, guard)
    if (
        probe := probe_batch(policy, observation, space, state)
        if observation.outline
        else probe_concurrency(policy, observation, state)
    ):
        return _act(policy, probe, observation, state)
    if advice := _advice(policy, observation, estimates, state):
        verdicts.insert(0, (advice, "advise"))
    if not verdicts:
        return _hold("at_best", "no other settings are predicted to do better", observation, state)
    proposal, guard = verdicts[0]
    reason, message = explain(proposal.target, observation, state.signals, estimates)
    return _decision(
        replace(proposal, reason=reason, message=message), observation.knobs, observation, state, guard
    ), state


def _with_room_for_backlog(target: Knobs, observation: Observation, space: Space) -> Knobs:
    """Raise the limit along with a much smaller batch. Else the groups in flight would fall due in oversized steps."""
    if target.batch_groups > observation.knobs.batch_groups / 2:
        return target
    steps = math.ceil(observation.knobs.batch_groups * min(observation.knobs.max_staleness, 2) / target.batch_groups)
    return target._replace(max_staleness=max(target.max_staleness, min(steps, space["max_staleness"][1])))


def _space(policy: Policy, observation: Observation, estimates: Estimates, state: State, *modes: str) -> Space:
    """The values that the planner may choose from now, for the knobs whose mode is among `modes`."""
    fixed: list[Knob] = [] if estimates.noise_known or observation.knobs.batch_groups == 1 else ["batch_groups"]
    space = dict(
        free_space(policy, observation, [*fixed, *(knob for knob in KNOBS if knob in observation.lacking)], modes)
    )
    low, high = space["batch_groups"]
    space["batch_groups"] = min(max(low, 2), high), high  # a batch of one group gives no reading of the noise
    low, high = space["max_staleness"]
    space["max_staleness"] = low, min(high, max(low, state.collapsed_limit(policy, observation)))
    return state.history.without_reversals(space, observation, policy.guards.undo_rest_steps, undone_only=True)


def _guard(
    policy: Policy, found: Plan, observation: Observation, state: State, estimates: Estimates
) -> tuple[list[tuple[Proposal, str | None]], State]:
    """Pair each proposal with the guard that blocks it, or None. A role move comes before a change that needs none."""
    rules, now = policy.guards, observation.knobs
    move_gain = found.gain_of_the_move
    tune_gain = found.staying_gain
    if found.staying.max_staleness < now.max_staleness and tune_gain > -policy.planner.staleness_tolerance / 2:
        tune_gain = max(tune_gain, rules.min_gain)  # a lower limit that costs no speed counts as a gain
    history = replace(
        state.history,
        moving=guards.continued(state.history.moving, found.moving, move_gain, rules.min_move_gain, observation),
        tuning=guards.continued(state.history.tuning, found.staying, tune_gain, rules.min_gain, observation),
    )
    verdicts: list[tuple[Proposal, str | None]] = []
    if found.moving.trainers != now.trainers and move_gain > 0:
        guard = guards.move_objection(rules, move_gain, history, observation, estimates.costs.move_s)
        verdicts.append((Proposal(found.moving, predicted_gain=found.moving_gain), guard))
    else:
        history = replace(history, moving=None)
    if found.staying != now and tune_gain > 0:
        guard = guards.objection(rules, tune_gain, history.tuning, observation.step, history.changed_at)
        verdicts.append((Proposal(found.staying, predicted_gain=found.staying_gain), guard))
    return verdicts, replace(state, history=history)


def _advice(policy: Policy, observation: Observation, estimates: Estimates, state: State) -> Proposal | None:
    """The change that the planner would make if it could also move the knobs in `advise` mode."""
    advised = {knob for knob in KNOBS if policy.mode(knob) == "advise"}
    if not advised:
        return None
    found = plan(policy, observation, estimates, _space(policy, observation, estimates, state, "auto", "advise"), None)
    worthwhile = (
        found.moving_gain >= policy.guards.min_gain and advised & observation.knobs.differences(found.moving).keys()
    )
    return Proposal(found.moving, predicted_gain=found.moving_gain) if worthwhile else None


def _way_back(policy: Policy, undo: Proposal, observation: Observation) -> Knobs:
    back = {knob: undo.target.get(knob) for knob in KNOBS if policy.mode(knob) == "auto"}
    return policy.enforced(observation.knobs.changed(back), observation.limits)


def _resize(policy: Policy, resize: Resize, observation: Observation, state: State) -> Turn:
    """The knobs suit another size, so the planner is free to correct them at once."""
    reason = "more_slots" if resize.slots > observation.limits.slots else "fewer_slots"
    decision, state = _act(policy, Proposal(resize.knobs, reason, resize.message), observation, state)
    history = replace(state.history, last_changes={})
    return replace(decision, slots=resize.slots), replace(state, history=history, best=None)


def _undo(policy: Policy, proposal: Proposal, observation: Observation, state: State) -> Turn:
    direction = (observation.knobs.trainers > proposal.target.trainers) - (
        observation.knobs.trainers < proposal.target.trainers
    )
    history = replace(state.history, undone_at=observation.step, undone_direction=direction)
    return _act(policy, proposal, observation, replace(state, history=history))


def _act(policy: Policy, proposal: Proposal, observation: Observation, state: State, guard: str | None = None) -> Turn:
    history = state.history.after_change(observation.step, observation.knobs, proposal.target)
    state = replace(state, history=history, review=state.review.after_change(observation, proposal.predicted_gain))
    return _decision(proposal, proposal.target, observation, state, guard), state


def _hold(reason: str, message: str, observation: Observation, state: State) -> Turn:
    return Decision(
        observation.step, reason, message, observation.knobs, observation.knobs, state.learning_rate_scale
    ), state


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
