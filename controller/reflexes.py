"""Reflexes are changes that take effect at once, with no plan and no guard."""

from collections.abc import Mapping

from controller.decision import Proposal
from controller.knobs import Knob
from controller.observation import Observation
from controller.policy import Policy


def reflex(
    policy: Policy, observation: Observation, expected_ess: float, sections: Mapping[str, str]
) -> Proposal | None:
    """`sections` is the state's `scripted_under`."""
    return (
        _scripted(policy, observation)
        or _enforced(policy, observation, sections)
        or _ess_collapse(policy, observation, expected_ess)
    )


def scripted_sections(policy: Policy, step: int, known: Mapping[str, str]) -> dict[str, str]:
    """The policy's section for each knob that its script sets after this step, or set earlier with none `known`."""
    knobs = ((move.step, knob) for move in policy.script if move.step <= step for knob in move.values)
    return {knob: _section(policy, knob) for when, knob in knobs if when == step or knob not in known}


def _section(policy: Policy, knob: Knob) -> str:
    return str(getattr(policy, knob).model_dump_json(include={"mode", "value", "min", "max", "use"}))


def _scripted(policy: Policy, observation: Observation) -> Proposal | None:
    wanted = {
        knob: value for move in policy.script if move.step == observation.step for knob, value in move.values.items()
    }
    if not wanted:
        return None
    if wanted.get("trainers", 0) >= observation.limits.slots:
        wanted["lending"] = 1
    return Proposal(
        observation.limits.made_workable(observation.knobs.changed(wanted)), "scripted", "the policy's script sets this"
    )


def _enforced(policy: Policy, observation: Observation, sections: Mapping[str, str]) -> Proposal | None:
    """Reapply pinned values and bounds after the policy or the slots change.

    A knob is exempt while it has the value that a script gave it, unless its section has been edited since.
    """
    past = sorted((move for move in policy.script if move.step <= observation.step), key=lambda move: move.step)
    given = {knob: value for move in past for knob, value in move.values.items()}
    workable = observation.limits.made_workable(observation.knobs.changed(given))
    scripted = {
        knob
        for knob in given
        if workable.get(knob) == observation.knobs.get(knob) and sections.get(knob) in (None, _section(policy, knob))
    }
    if "trainers" in scripted and observation.knobs.trainers == observation.limits.slots:
        scripted.add("lending")
    changes = observation.knobs.differences(policy.enforced(observation.knobs, observation.limits))
    target = observation.limits.made_workable(
        observation.knobs.changed({k: v for k, v in changes.items() if k not in scripted})
    )
    message = "the policy's pinned values or bounds require it"
    return Proposal(target, "policy", message) if target != observation.knobs else None


def _ess_collapse(policy: Policy, observation: Observation, expected_ess: float) -> Proposal | None:
    """Lower the staleness limit if ESS is low and unexpected. A low ESS that the planner predicted was its choice."""
    ess, limit = observation.trainer.ess, observation.knobs.max_staleness
    floor = min(policy.guards.ess_floor, policy.guards.ess_surprise * expected_ess)
    # While groups admitted under a higher limit are still arriving, there is no reason to lower it again.
    if ess is None or not 0 < ess < floor or not 0 < observation.batch.staleness_max <= limit:
        return None
    lowered = max(observation.batch.staleness_max // 2, policy.bounds("max_staleness", observation.limits)[0])
    if policy.mode("max_staleness") != "auto" or lowered >= limit:
        return None
    message = f"ESS fell to {ess:.2f}, where {expected_ess:.2f} was expected at this lag"
    return Proposal(observation.knobs._replace(max_staleness=lowered), "ess_collapse", message)
