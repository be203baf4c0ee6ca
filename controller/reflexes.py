"""Reflexes are changes that take effect at once, with no plan and no gate."""

from collections.abc import Mapping

from controller.decision import Change
from controller.knobs import Knob
from controller.observation import Observation
from controller.policy import Policy


def reflex(
    policy: Policy, observation: Observation, expected_ess: float, low_ess_steps: int, sections: Mapping[str, str]
) -> Change | None:
    """`low_ess_steps` is the state's, and `sections` is its `scripted_under`."""
    return (
        _scripted(policy, observation)
        or _enforced(policy, observation, sections)
        or _ess_collapse(policy, observation, expected_ess, low_ess_steps)
    )


def scripted_sections(policy: Policy, step: int, known: Mapping[str, str]) -> dict[str, str]:
    """The policy's section for each knob that its script sets after this step, or set earlier with none `known`."""
    sections: dict[str, str] = {}
    for move in policy.script:
        for knob in move.values:
            if move.step == step or (move.step < step and knob not in known):
                sections[knob] = _section(policy, knob)
    return sections


def _section(policy: Policy, knob: Knob) -> str:
    return str(getattr(policy, knob).model_dump_json(include={"mode", "value", "min", "max", "use"}))


def _scripted(policy: Policy, observation: Observation) -> Change | None:
    moves = [move for move in policy.script if move.step == observation.step]
    wanted = {knob: value for move in moves for knob, value in move.values.items()}
    if not wanted:
        return None
    if wanted.get("trainers", 0) >= observation.limits.slots:
        wanted["lending"] = 1
    target = observation.limits.made_workable(observation.knobs.changed(wanted))
    return Change(target, "scripted", "the policy's script sets this")


def _enforced(policy: Policy, observation: Observation, sections: Mapping[str, str]) -> Change | None:
    """Reapply pinned values and bounds after the policy or the slots change."""
    now = observation.knobs
    exempt = _held_by_script(policy, observation, sections)
    required = now.differences(policy.enforced(now, observation.limits))
    changes = {knob: value for knob, value in required.items() if knob not in exempt}
    target = observation.limits.made_workable(now.changed(changes))
    if target == now:
        return None
    return Change(target, "policy", "the policy's pinned values or bounds require it")


def _held_by_script(policy: Policy, observation: Observation, sections: Mapping[str, str]) -> set[Knob]:
    """The knobs that still have the value that a script gave them, unless their section has been edited since."""
    now = observation.knobs
    past = sorted((move for move in policy.script if move.step <= observation.step), key=lambda move: move.step)
    given = {knob: value for move in past for knob, value in move.values.items()}
    scripted = observation.limits.made_workable(now.changed(given))
    held: set[Knob] = set()
    for knob in given:
        is_unedited = sections.get(knob) in (None, _section(policy, knob))
        if is_unedited and scripted.get(knob) == now.get(knob):
            held.add(knob)
    if "trainers" in held and now.trainers == observation.limits.slots:
        held.add("lending")
    return held


def ess_is_low(policy: Policy, observation: Observation, expected_ess: float) -> bool:
    """A low ESS that the planner predicted was its choice, so only an unexpected one counts."""
    ess = observation.trainer.ess
    return ess is not None and 0 < ess < policy.guards.ess_floor * expected_ess


def _ess_collapse(policy: Policy, observation: Observation, expected_ess: float, low_steps: int) -> Change | None:
    """Lower the staleness limit if ESS stays low. In one step that may be a few tokens, which the loss truncates."""
    if low_steps < 2:
        return None
    ess = observation.trainer.ess
    limit = observation.knobs.max_staleness
    # While groups admitted under a higher limit are still arriving, there is no reason to lower it again.
    if not 0 < observation.batch.staleness_max <= limit:
        return None
    lowest, _ = policy.bounds("max_staleness", observation.limits)
    lowered = max(observation.batch.staleness_max // 2, lowest)
    if policy.mode("max_staleness") != "auto" or lowered >= limit:
        return None
    message = f"ESS fell to {ess:.2f}, where {expected_ess:.2f} was expected at this lag"
    return Change(observation.knobs._replace(max_staleness=lowered), "ess_collapse", message)
