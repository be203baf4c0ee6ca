"""The controller's whole law. After each training step, `decide` updates the signals and does the following.

**The watchdog** (`watchdog/`) comes first. It warns when the training reward, the held-out reward or the measured gain
has surely lost a quarter of what was gained, or when the entropy, the gradient's norm or the gap at lag 0 has run away
since the reward last rose. Under a warning the rate doesn't rise, and the last good step is kept. It calls a collapse
when half of the training reward's gain is surely lost, or when the model earns only the lowest reward or has spent its
entropy for nothing. The run then goes back to the good step, if the policy allows. It also names a stall and a solved
task, which are no alarms.

**Reflexes** (`reflexes.py`) obey the policy's script, pins and bounds at once, and halve the staleness limit when ESS
has been under half of what was expected for two steps.

**The planner** (`planner.py`) chooses the split, lending, the concurrency, the batch and the limit together, for the
most progress a second. A step's seconds come from a model of the pipeline, fitted to the engines' and the trainer's
timings, and corrected by the step times measured at each layout (`signals/pace.py`). A step's progress is
`B / (B + phi)` for `B` groups and a noise scale `phi`, less what lag costs (`model/goodput.py`). The more headroom
the measured gain shows for the rate, the nearer it is to the root of that, and the smaller the batch stays. Other rules
add episodes while too few keep the trainer waiting (`episodes.py`), and give back slots that a time budget can spare
(`sizing.py`). The user's own logic may take the planner's place.

**The gate** (`gate.py`) judges what each of these wants. A change costs the seconds for which it pauses training, plus
a twentieth of a step. Its sure gain is that at the worse end of the estimates' 80% intervals. Each second for which it
is wanted forgoes the share of a second that it would surely save. It is made once the seconds forgone, and those that
the time left can still save, are both twice its cost: once for the change, and once for the way back. For example, a
role move that pauses for 9 s and makes steps of 20 s a quarter faster needs 20 s, and forgoes 4 s a step, so it is made
after five steps. The first move counts as wanted for 20 steps already, and a knob turns back only for a gain beyond
that for which it was turned.

**The check** (`review.py`) compares eight steps after a change with those before it: by the tokens trained a second,
or for the batch and the limit by the measured gain in reward a second. A change that surely lost is undone, and rests
for 50 steps.

**The rate** (`rate.py`) costs nothing to change, so it needs no gate. The trainer measures each step's gain, and the
part of it that the step's size lost. Together they give an interval for the best rate. The rate is the policy's prior
(the job's rate scaled for the batch, or under `auto` one whose step has an ordinary KL), moved to the nearer end of
that interval. It never rises under an alarm, and beyond the job's by at most 2 times a step. Under `auto`, a step's KL
also stays within the share of a budget that is surely signal.

The numbers are the defaults of `policy.py`. Pickles refer to `decide` by this module's name, so that must not change.
"""

from dataclasses import replace

from controller.decision import Decision, RateChange
from controller.episodes import set_episodes
from controller.explain import environment_warning, scoring_warning
from controller.knob_choice import Turn, choose_knobs, hold
from controller.knobs import KNOBS
from controller.logic import Logic
from controller.observation import Observation
from controller.policy import Policy
from controller.rate import after_collapse, set_rate
from controller.state import State
from controller.watchdog.messages import announcement, rollback_warning


def decide(policy: Policy, seen: Observation, state: State, logic: Logic | None = None) -> Turn:
    """Choose the knobs for the next step from `seen`, this step's observation. Pass the new state to the next call.

    `logic` is an object of the class that the policy names, if it names one.
    """
    observation = seen
    earlier = state.signals
    used_scale = state.learning_rate_scale * observation.schedule_scale
    expected_ess = earlier.learning.expected_ess(observation.batch.staleness_mean * used_scale)
    signals = earlier.observe(observation, policy.estimation, used_scale)
    state = replace(state, signals=signals, review=state.review.after_step(observation, policy.guards))
    if signals.health.collapse and state.rollbacks < policy.collapse.max_rollbacks:
        return _roll_back(observation, state)

    decision, state = choose_knobs(policy, observation, state, expected_ess, logic)
    decision, state = _with_rate(policy, observation, decision, state)
    if news := announcement(observation.step, earlier.health, signals.health):
        decision = replace(decision, warning=news)
    if not decision.warning:
        decision, state = _with_bottleneck_warning(policy, observation, decision, state)
    if observation.lacking and decision.after == decision.before:
        decision = _with_what_is_lacking(policy, observation, decision)
    return _with_episodes(policy, observation, _with_alarm(decision, state), state)


def _with_alarm(decision: Decision, state: State) -> Decision:
    health = state.signals.health
    return replace(decision, alarm=health.alarm, alarm_cause=health.alarm_cause, plateau=health.plateau)


def _roll_back(observation: Observation, state: State) -> Turn:
    health = state.signals.health
    capped = after_collapse(state)
    decision = replace(
        hold("roll_back", str(health.collapse), observation, capped),
        rate_change=RateChange(state.learning_rate_scale, capped.learning_rate_scale, "the run collapsed"),
        warning=rollback_warning(observation.step, health, capped.rate_cap or 1.0),
        roll_back_to=health.healthy_step,
    )
    return _with_alarm(decision, state), capped


def _with_rate(policy: Policy, observation: Observation, decision: Decision, state: State) -> Turn:
    """Add the learning rate to a decision. Its change gives the reason only if nothing else changes."""
    change, state = set_rate(policy, observation, decision.after.batch_groups, state)
    if observation.only_advises:
        if change:
            decision = _with_rate_advice(decision, change)
        return replace(decision, learning_rate_scale=1.0), replace(state, learning_rate_scale=1.0)

    decision = replace(decision, learning_rate_scale=state.learning_rate_scale, rate_change=change)
    knobs_stay = decision.after == decision.before and not decision.slots
    if change and knobs_stay and decision.guard != "advise":
        reason = "higher_rate" if change.after > change.before else "lower_rate"
        reason = "policy" if state.pinned_rate_scale else reason
        decision = replace(
            decision, reason=reason, message=change.message, predicted_gain=change.predicted_gain, guard=None
        )
    return decision, state


def _with_rate_advice(decision: Decision, change: RateChange) -> Decision:
    if decision.guard == "advise":
        knobs = decision.inputs["proposed"]
        reason = decision.reason
        message = f"{decision.message}; {change.message}"
    else:
        knobs = decision.after._asdict()
        reason = "higher_rate" if change.after > 1 else "lower_rate"
        message = change.message
    inputs = {**decision.inputs, "proposed": knobs | {"learning_rate_scale": change.after}}
    return replace(decision, reason=reason, message=message, guard="advise", inputs=inputs)


def _with_bottleneck_warning(policy: Policy, observation: Observation, decision: Decision, state: State) -> Turn:
    """Warn of a bottleneck that no knob can mend. Each warning is given once in a run."""
    if not state.warned_of_scoring:
        warning = scoring_warning(policy, observation, state.signals)
        if warning:
            return replace(decision, warning=warning), replace(state, warned_of_scoring=True)
    if not state.warned_of_environment:
        warning = environment_warning(policy, observation, state.signals)
        if warning:
            return replace(decision, warning=warning), replace(state, warned_of_environment=True)
    return decision, state


def _with_what_is_lacking(policy: Policy, observation: Observation, decision: Decision) -> Decision:
    lacking = observation.lacking
    needs = "; ".join(f"{name} holds, as it needs {' and '.join(signals)}" for name, signals in lacking.items())
    none_can_move = all(knob in lacking or policy.mode(knob) == "pinned" for knob in KNOBS)
    if none_can_move and decision.reason in ("at_best", "between_plans", "missing_signals", "pinned"):
        return replace(decision, reason="missing_signals", message=needs)
    return replace(decision, message=f"{decision.message}; {needs}")


def _with_episodes(policy: Policy, observation: Observation, decision: Decision, state: State) -> Turn:
    """Add the limit on episodes in flight to a decision. Advice on it is given only if nothing else changes."""
    change, state = set_episodes(policy, observation, decision.after, state)
    others_change = decision.after != decision.before or decision.rate_change or decision.slots
    if change and not others_change:
        decision = replace(
            decision,
            reason=change.reason,
            message=change.message,
            predicted_gain=None,
            guard=change.guard,
            inputs={"proposed": decision.after._asdict() | {"episodes": change.episodes}, **change.figures},
        )
    elif change and change.guard != "advise":
        decision = replace(decision, message=f"{decision.message}; {change.message}")
    return replace(decision, episodes=state.episodes if observation.episodes else None), state
