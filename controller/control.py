"""One turn of the controller: update the signals, plan, and apply a proposal unless a guard blocks it."""

import math
from dataclasses import replace

from controller import guards
from controller.decision import Decision, Proposal
from controller.explain import explain
from controller.knobs import KNOBS, Knob, Knobs
from controller.model.search import Space
from controller.observation import Observation
from controller.planner import Plan, free_space, plan
from controller.policy import Policy
from controller.reflexes import reflex, scripted_sections
from controller.review import Review
from controller.signals.estimates import Estimates
from controller.state import State

Turn = tuple[Decision, State]


def decide(policy: Policy, seen: Observation, state: State) -> Turn:
    """Choose the knobs for the next step from this step's observation. Pass the returned state to the next call."""
    expected_ess = state.signals.learning.expected_ess(seen.batch.staleness_mean * state.learning_rate_scale)
    signals = state.signals.observe(seen, policy.estimation, state.learning_rate_scale)
    state = replace(state, signals=signals, review=state.review.after_step(seen, policy.guards))
    state = state.with_batch(policy, seen.knobs.batch_groups, policy.learning_rate.tolerance)
    if sections := scripted_sections(policy, seen.step, state.scripted_under):
        state = replace(state, scripted_under=state.scripted_under | sections)
    if proposal := reflex(policy, seen, expected_ess, state.scripted_under):
        if proposal.reason == "ess_collapse":
            state = replace(state, collapsed_at=seen.step, collapsed_lag=seen.batch.staleness_max, review=Review())
        return _act(policy, proposal, seen, state)
    if seen.move_pending:
        return _hold("move_in_progress", "a role move is under way", seen, state)
    if missing := signals.missing(seen.step, policy.estimation):
        return _hold("missing_signals", f"no recent readings of {', '.join(missing)}", seen, state)
    if not _plan_is_due(policy, seen, state):
        return _hold("between_plans", "no new plan is due yet", seen, state)

    estimates = signals.estimates(policy, seen, state.start_batch_groups)
    undo, review = state.review.verdict(estimates.learning, policy.guards)
    payback_s = policy.lending.payback_factor * estimates.costs.lend_s
    lend_groups = payback_s * seen.batch.groups / max(seen.interval_s, 1e-9)
    state = replace(state, review=review, planned_at=seen.step, min_lend_groups=lend_groups)
    if undo and policy.mode("trainers") == "auto":
        return _undo(policy, undo, seen, state)
    if all(policy.mode(knob) == "pinned" for knob in KNOBS):
        return _hold("pinned", "the policy pins every knob", seen, state)
    return _plan(policy, seen, estimates, state)


def _plan_is_due(policy: Policy, seen: Observation, state: State) -> bool:
    history = state.history
    change_pending = history.tuning or history.moving or history.changed_at >= state.planned_at
    return bool(change_pending) or seen.step - state.planned_at >= policy.planner.every_steps


def _plan(policy: Policy, seen: Observation, estimates: Estimates, state: State) -> Turn:
    explore = seen.step - state.explored_at >= min(policy.planner.explore_every_steps, seen.step / 2) or seen.moved
    start = None if explore else state.best
    found = plan(policy, seen, estimates, _space(policy, seen, estimates, state, "auto"), start)
    state = replace(state, best=found.moving, explored_at=seen.step if explore else state.explored_at)
    verdicts, state = _guard(policy, found, seen, state, estimates)
    for proposal, guard in verdicts:
        if guard is None:
            target = guards.rate_limited(policy.guards, seen.knobs, proposal.target)
            reason, message = explain(target, seen, state.signals, estimates)
            limited = "rate_limit" if target != proposal.target else None
            return _act(policy, Proposal(target, reason, message, proposal.predicted_gain), seen, state, limited)
    if probe := _probe(policy, seen, state):
        return _act(policy, probe, seen, state)
    if advice := _advice(policy, seen, estimates, state):
        verdicts.insert(0, (advice, "advise"))
    if not verdicts:
        return _hold("at_best", "no other settings are predicted to do better", seen, state)
    proposal, guard = verdicts[0]
    reason, message = explain(proposal.target, seen, state.signals, estimates)
    return _decision(replace(proposal, reason=reason, message=message), seen.knobs, seen, state, guard), state


def _space(policy: Policy, seen: Observation, estimates: Estimates, state: State, *modes: str) -> Space:
    """The values that the planner may choose from now, for the knobs whose mode is among `modes`."""
    fixed: list[Knob] = [] if estimates.noise_known or seen.knobs.batch_groups == 1 else ["batch_groups"]
    space = dict(free_space(policy, seen, fixed, modes))
    low, high = space["batch_groups"]
    space["batch_groups"] = min(max(low, 2), high), high  # a batch of one group gives no reading of the noise
    if seen.step - state.collapsed_at < policy.guards.undo_rest_steps:
        low, high = space["max_staleness"]
        space["max_staleness"] = low, min(high, max(low, state.collapsed_lag - 1))
    return space


def _guard(
    policy: Policy, found: Plan, seen: Observation, state: State, estimates: Estimates
) -> tuple[list[tuple[Proposal, str | None]], State]:
    """Pair each proposal with the guard that blocks it, or None. A role move comes before a change that needs none."""
    rules, now = policy.guards, seen.knobs
    move_gain = (1 + found.moving_gain) / (1 + max(found.staying_gain, 0)) - 1
    tune_gain = found.staying_gain
    if found.staying.max_staleness < now.max_staleness and tune_gain > -policy.planner.staleness_tolerance / 2:
        tune_gain = max(tune_gain, rules.min_gain)  # a lower limit that costs no speed counts as a gain
    history = replace(
        state.history,
        moving=guards.continued(state.history.moving, found.moving, move_gain, rules.min_move_gain, seen),
        tuning=guards.continued(state.history.tuning, found.staying, tune_gain, rules.min_gain, seen),
    )
    verdicts: list[tuple[Proposal, str | None]] = []
    if found.moving.trainers != now.trainers and move_gain > 0:
        guard = guards.move_objection(rules, move_gain, history, seen, estimates.costs.move_s)
        verdicts.append((Proposal(found.moving, predicted_gain=found.moving_gain), guard))
    else:
        history = replace(history, moving=None)
    if found.staying != now and tune_gain > 0:
        guard = guards.objection(rules, tune_gain, history.tuning, seen.step, history.changed_at)
        verdicts.append((Proposal(found.staying, predicted_gain=found.staying_gain), guard))
    return verdicts, replace(state, history=history)


def _probe(policy: Policy, seen: Observation, state: State) -> Proposal | None:
    """Propose another concurrency if latency was measured at only one batch size, which leaves its slope a guess."""
    share, now = policy.planner.probe_share, seen.knobs.concurrency
    spread = math.sqrt(state.signals.costs.log_sequences.variance)
    rested = seen.step - max(state.history.changed_at, 0) >= policy.planner.probe_after_steps
    if policy.mode("concurrency") != "auto" or not rested or spread >= share / 4:
        return None
    low, high = policy.bounds("concurrency", seen.limits)
    tries = (math.ceil(now * (1 + share)), math.floor(now * (1 - share)))
    if (concurrency := next((value for value in tries if low <= value <= high), None)) is None:
        return None
    return Proposal(seen.knobs._replace(concurrency=concurrency), "probe", "latency is known at only one concurrency")


def _advice(policy: Policy, seen: Observation, estimates: Estimates, state: State) -> Proposal | None:
    """The change that the planner would make if it could also move the knobs in `advise` mode."""
    advised = {knob for knob in KNOBS if policy.mode(knob) == "advise"}
    if not advised:
        return None
    found = plan(policy, seen, estimates, _space(policy, seen, estimates, state, "auto", "advise"), None)
    worthwhile = found.moving_gain >= policy.guards.min_gain and advised & seen.knobs.differences(found.moving).keys()
    return Proposal(found.moving, predicted_gain=found.moving_gain) if worthwhile else None


def _undo(policy: Policy, proposal: Proposal, seen: Observation, state: State) -> Turn:
    direction = 1 if seen.knobs.trainers > proposal.target.trainers else -1
    history = replace(state.history, undone_at=seen.step, undone_direction=direction)
    back = {knob: proposal.target.get(knob) for knob in KNOBS if policy.mode(knob) == "auto"}
    target = policy.enforced(seen.knobs.changed(back), seen.limits)
    return _act(policy, replace(proposal, target=target), seen, replace(state, history=history))


def _act(policy: Policy, proposal: Proposal, seen: Observation, state: State, guard: str | None = None) -> Turn:
    now, target = seen.knobs, proposal.target
    history = replace(state.history, tuning=None, changed_at=seen.step)
    if target.trainers != now.trainers:
        history = replace(history, moving=None, moved_at=seen.step)
        state = replace(state, review=state.review.after_move(now, proposal.predicted_gain, policy.guards))
    if target.batch_groups != now.batch_groups:
        state = state.with_batch(policy, target.batch_groups)
    state = replace(state, history=history)
    return _decision(proposal, target, seen, state, guard), state


def _hold(reason: str, message: str, seen: Observation, state: State) -> Turn:
    return Decision(seen.step, reason, message, seen.knobs, seen.knobs, state.learning_rate_scale), state


def _decision(proposal: Proposal, after: Knobs, seen: Observation, state: State, guard: str | None) -> Decision:
    return Decision(
        step=seen.step,
        reason=proposal.reason,
        message=proposal.message,
        before=seen.knobs,
        after=after,
        learning_rate_scale=state.learning_rate_scale,
        predicted_gain=proposal.predicted_gain,
        guard=guard,
        inputs={"proposed": proposal.target._asdict(), **state.signals.describe(seen.step)},
    )
