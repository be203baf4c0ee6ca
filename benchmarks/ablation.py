"""What each rule of the controller earns, simulated: `python -m benchmarks.ablation [RULE ...]`.

Each rule is switched off in turn, on the cases that it is for. A real learner's case is timed to a held-out reward, and
the others to the simulator's own measure of progress. To ablate a release's rules, put its checkout on `PYTHONPATH`,
and run this file by its path: a rule that the controller lacks is left out.
"""

import pkgutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from statistics import fmean, geometric_mean
from typing import Annotated, Any, NamedTuple
from unittest.mock import patch

from typer import Argument

from benchmarks.command_line import run_command
from benchmarks.runs import EXAMPLES
from benchmarks.tables import print_table
from controller.control import decide
from controller.observation import Observation
from controller.policy import Policy
from trimtab.simulation.records import Records
from trimtab.simulation.scenario import Scenario, load_scenario, scenario_from
from trimtab.simulation.simulate import simulate

SEEDS = range(100, 103)
PHASE = {"at": 0.0, "prompt_tokens": 300, "response_tokens": 1000, "noise_scale_groups": 16}


def shipped(name: str, *overrides: str) -> Scenario:
    return load_scenario(EXAMPLES / f"{name}.toml", overrides)


def small(*phases: dict[str, Any], costs: dict[str, Any] | None = None, **keys: Any) -> Scenario:
    profile = {"base": "h100-qwen3-8b", **(costs or {})}
    usual = {"gpus": 16, "profile": profile, "max_tokens": 4096, "target_progress": 30, "phase": [PHASE, *phases]}
    return scenario_from(usual | keys, "the ablation")


def engines_seem_faster(observation: Observation) -> Observation:
    """The engines' own timings leave out half of their time, so the model is wrong about sampling."""
    decode = [reading._replace(seconds=reading.seconds / 2) for reading in observation.samplers.decode]
    return replace(observation, samplers=replace(observation.samplers, decode=decode))


SWINGS = [{"at": index / 16, "zero_advantage_share": 0.85 * (index % 2)} for index in range(1, 17)]
HINGE = {"base_ms": 8.0, "per_sequence_ms": 0.02, "per_kv_token_ms": 3e-5, "knee_sequences": 40.0, "past_knee_ms": 0.6}
CASES = {
    "steady": shipped("scenarios/steady-64", "target_progress=30"),
    "growing": shipped("scenarios/growing-64", "target_progress=40"),
    "jitter": small(timing_noise=0.2),
    "dense": shipped("learners/dense"),
    "noisy": shipped("learners/noisy"),
    "swings": small(*SWINGS, costs={"move_s": 60.0}, gpus=32, target_progress=50, controller_has_profile=True),
    "large batch": shipped("tuning/cold-moves-32b", "target_progress=30"),
    "wrong model": small({"at": 0.01, "response_tokens": 2500}),
    "costly sharding": small(costs={"min_trainers": 1, "train_sharding_s": 200.0}, gpus=8, start={"trainers": 1}),
    "ESS falls": small({"at": 0.3}, {"at": 0.31, "ess_decay_per_lag": 3.0}, target_progress=20),
    "hinge": small(costs={"decode": HINGE}, target_progress=45),
    "poor split": small({"at": 0.01, "response_tokens": 2500}, start={"trainers": 13}, target_progress=10),
    "costly moves": shipped("tuning/slow-moves"),
    "few episodes": shipped("scenarios/search-agent-16", "target_progress=8", "start.episodes=64"),
}
READINGS = {"wrong model": engines_seem_faster}
FORMULA = ("steady", "growing", "jitter")
USUAL = (*FORMULA, "dense", "noisy")


class Rule(NamedTuple):
    cases: tuple[str, ...]
    without: dict[str, Any]
    """Policy keys, and names in the code after a `:`, with the values that switch the rule off."""


def nothing(*_: Any) -> None:
    return None


RULES = {
    "the gate, or the release's payback": Rule((*USUAL, "swings"), {"guards.payback_factor": 0.0}),
    "the first move's head start": Rule(
        (*USUAL, "poor split"), {"controller.gate:Gate._head_start_steps": lambda *_: 0}
    ),
    "claims against turning back": Rule(USUAL, {"controller.gate:Gate.uncontradicted": lambda *_: 1.0}),
    "measured step times": Rule(
        (*FORMULA, "wrong model", "costly sharding"), {"controller.signals.pace:Pace.correction": nothing}
    ),
    "undo": Rule(("costly sharding",), {"controller.review:_surely_lost": nothing}),
    "cautious moves": Rule(
        (*FORMULA, "costly moves"), {"controller.signals.estimates:Estimates.against_a_move": lambda self, _: self}
    ),
    "the noise scale's interval": Rule(USUAL, {"controller.planner:WORST_CASE_SHARE": 1e-9}),
    "tolerance": Rule(FORMULA, {"planner.tolerance": 0.0}),
    "limit on a change": Rule((*FORMULA, "large batch"), {"guards.max_change_factor": 1e6}),
    "room for a backlog": Rule(("large batch",), {"controller.planner:_with_room_for_backlog": lambda to, *_: to}),
    "one reading after a long step": Rule(("large batch",), {"estimation.long_step_s": 1e9}),
    "ESS reflex": Rule(("ESS falls",), {"guards.ess_floor": 0.0}),
    "search for a hinge": Rule(("hinge",), {"controller.signals.knee:KneeSearch.better_curve": nothing}),
    "more episodes": Rule(("few episodes",), {"controller.episodes:_more_episodes": nothing}),
    "release: minimum gains": Rule(FORMULA, {"guards.min_gain": 0.0, "guards.min_move_gain": 0.0}),
    "release: persistence": Rule(USUAL, {"guards.persist_steps": 1}),
    "release: cooldown": Rule(FORMULA, {"guards.cooldown_steps": 0}),
    "release: reversal": Rule(FORMULA, {"guards.reverse_after_steps": 0}),
    "release: urgency": Rule(FORMULA, {"guards.urgent_gain": 1e9}),
    "release: undo": Rule(("dense", "noisy", "costly sharding"), {"guards.undo_loss": 1.0}),
    "release: probes": Rule(FORMULA, {"planner.probe_share": 0.0}),
}


class Result(NamedTuple):
    hours: float
    changes: float


def exists(name: str) -> bool:
    if ":" not in name:
        return name in Policy.numbers()
    try:
        pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return False
    return True


def through(readings: Callable[[Observation], Observation]) -> Callable[..., Any]:
    return lambda policy, observation, *rest: decide(policy, readings(observation), *rest)


@cache
def result(case: str, rule: str | None) -> Result:
    without = RULES[rule].without if rule else {}
    policy = Policy().changed({key: value for key, value in without.items() if ":" not in key})
    hours = []
    changes = []
    with ExitStack() as patches:
        for name, value in without.items():
            if ":" in name:
                patches.enter_context(patch(name.replace(":", "."), value))
        if case in READINGS:
            patches.enter_context(patch("trimtab.scheduling.control_loop.decide", through(READINGS[case])))
        for seed in SEEDS:
            records = Records()
            hours.append(simulate(CASES[case], policy, seed, [records])["hours"])
            changes.append(sum(each.before != each.after for each in records.decisions))
    return Result(geometric_mean(hours), fmean(changes))


def rows(names: list[str]) -> Iterator[list[Any]]:
    for name, rule in RULES.items():
        if not all(map(exists, rule.without)) or (names and not any(part in name for part in names)):
            continue
        pairs = {case: (result(case, None), result(case, name)) for case in rule.cases}
        speeds = {case: without.hours / usual.hours for case, (usual, without) in pairs.items()}
        changes = " / ".join(f"{fmean(pair[side].changes for pair in pairs.values()):.1f}" for side in (0, 1))
        by_case = ", ".join(f"{case} {speed:.2f}" for case, speed in speeds.items())
        yield [name, geometric_mean(speeds.values()), changes, by_case]


def main(rules: Annotated[list[str] | None, Argument(help="Parts of the rules' names")] = None) -> None:
    print_table(["rule", "speed with it, over without", "changes a run, with / without", "by case"], rows(rules or []))


if __name__ == "__main__":
    run_command(__doc__, main)
