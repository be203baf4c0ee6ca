"""What each rule of the controller earns, simulated: `python -m benchmarks.ablation [RULE ...] [--out FILE]`.

Each rule is switched off in turn, on the cases that it is for. A real learner's case is timed to a held-out reward, and
the others to the simulator's own measure of progress. To add a rule, add it to `RULES`, and any new case to `CASES`.
"""

import json
import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from statistics import fmean, stdev
from typing import Annotated, Any, NamedTuple
from unittest.mock import patch

from typer import Argument, Option

from benchmarks.command_line import run_command
from benchmarks.runs import EXAMPLES
from benchmarks.tables import print_table
from controller.control import decide
from controller.knobs import KNOBS
from controller.observation import Observation
from trimtab.config.policy_file import load_policy
from trimtab.proving.run import prove
from trimtab.simulation.records import Records
from trimtab.simulation.scenario import ProvingScenario, Scenario, load_scenario, scenario_from
from trimtab.simulation.simulate import simulate

PHASE = {"at": 0.0, "prompt_tokens": 300, "response_tokens": 1000, "noise_scale_groups": 16}
SOON_STEPS = 20
"""A knob that turns back within so many steps counts as a reversal."""


class Case(NamedTuple):
    scenario: Scenario
    policy: str = "default"
    readings: Callable[[Observation], Observation] = lambda observation: observation
    """What the controller is shown of each step."""


class Rule(NamedTuple):
    cases: tuple[str, ...]
    without: dict[str, Any]
    """Policy keys, and names in the code from `controller.` on, with the values that switch the rule off."""


def shipped(name: str, *overrides: str, policy: str = "default") -> Case:
    return Case(load_scenario(EXAMPLES / f"{name}.toml", overrides), policy)


def small(*phases: dict[str, Any], costs: dict[str, Any] | None = None, **keys: Any) -> Case:
    profile = {"base": "h100-qwen3-8b", **(costs or {})}
    usual = {"gpus": 16, "profile": profile, "max_tokens": 4096, "target_progress": 30, "phase": [PHASE, *phases]}
    return Case(scenario_from(usual | keys, "the ablation"))


def engines_seem_faster(observation: Observation) -> Observation:
    """The engines' own timings leave out half of their time, so the model is wrong about sampling."""
    decode = [reading._replace(seconds=reading.seconds / 2) for reading in observation.samplers.decode]
    return replace(observation, samplers=replace(observation.samplers, decode=decode))


def nothing(*_: Any) -> None:
    return None


LONGER = {"at": 0.01, "response_tokens": 2500}
SWINGS = [{"at": index / 16, "zero_advantage_share": 0.85 * (index % 2)} for index in range(1, 17)]
HINGE = {"base_ms": 8.0, "per_sequence_ms": 0.02, "per_kv_token_ms": 3e-5, "knee_sequences": 40.0, "past_knee_ms": 0.6}
CASES = {
    "steady": shipped("scenarios/steady-64", "target_progress=30"),
    "growing": shipped("scenarios/growing-64", "target_progress=40"),
    "jitter": small(timing_noise=0.2),
    "dense": shipped("learners/dense"),
    "noisy": shipped("learners/noisy"),
    "long": shipped("learners/long"),
    "low rate": shipped("learners/noisy", "learner.learning_rate=0.0004", policy="autopilot"),
    "high rate": shipped("learners/long", "learner.learning_rate=0.04", policy="autopilot"),
    "transformer": shipped("proving/growing/scenario", "learner.target_reward=0.696", "learner.max_hours=0.9"),
    "swings": small(*SWINGS, costs={"move_s": 60.0}, gpus=32, target_progress=50, controller_has_profile=True),
    "large batch": shipped("tuning/cold-moves-32b", "target_progress=30"),
    "wrong model": small(LONGER)._replace(readings=engines_seem_faster),
    "costly sharding": small(costs={"min_trainers": 1, "train_sharding_s": 200.0}, gpus=8, start={"trainers": 1}),
    "ESS falls": small({"at": 0.3}, {"at": 0.31, "ess_decay_per_lag": 3.0}, target_progress=20),
    "hinge": small(costs={"decode": HINGE}, target_progress=45),
    "poor split": small(LONGER, start={"trainers": 13}, target_progress=10),
    "short run": small(LONGER, start={"trainers": 13}, target_progress=4)._replace(policy="conservative"),
    "costly moves": shipped("tuning/slow-moves"),
    "full cache": shipped("scenarios/growing-8", "target_progress=20", "start.concurrency=512"),
    "few episodes": shipped("scenarios/search-agent-16", "target_progress=8", "start.episodes=64"),
}
RULES = {
    "the gate": Rule(("steady", "jitter", "dense", "swings"), {"guards.payback_factor": 0.0}),
    "the first move's head start": Rule(
        ("steady", "poor split", "short run"), {"controller.gate.Gate._head_start_steps": lambda *_: 0}
    ),
    "claims against turning back": Rule(
        ("jitter", "dense", "costly sharding"), {"controller.gate.Gate.uncontradicted": lambda *_: 1.0}
    ),
    "measured step times": Rule(
        ("jitter", "wrong model", "costly sharding"), {"controller.signals.pace.Pace.correction": nothing}
    ),
    "undo": Rule(("costly sharding",), {"controller.review._surely_lost": nothing}),
    "cautious moves": Rule(
        ("jitter", "costly moves", "costly sharding"),
        {"controller.signals.estimates.Estimates.against_a_move": lambda self, _: self},
    ),
    "the noise scale's interval": Rule(("steady", "dense", "noisy"), {"controller.planner.WORST_CASE_SHARE": 1e-9}),
    "tolerance": Rule(("steady", "growing"), {"planner.tolerance": 0.0}),
    "limit on a change": Rule(("jitter", "large batch"), {"guards.max_change_factor": 1e6}),
    "room for a backlog": Rule(("large batch",), {"controller.planner._with_room_for_backlog": lambda to, *_: to}),
    "one reading after a long step": Rule(("large batch",), {"estimation.long_step_s": 1e9}),
    "ESS reflex": Rule(("ESS falls",), {"guards.ess_floor": 0.0}),
    "search for a hinge": Rule(("hinge",), {"controller.signals.knee.KneeSearch.better_curve": nothing}),
    "the cost of a full cache": Rule(("full cache",), {"controller.model.pipeline.CROWDING_COST": 0.0}),
    "more episodes": Rule(("few episodes",), {"controller.episodes._more_episodes": nothing}),
    "the rate follows the batch": Rule(("dense", "noisy", "long"), {"learning_rate.follow_batch": False}),
    "headroom": Rule(
        ("dense", "noisy", "long", "transformer"), {"controller.signals.gain.GainCurve.headroom": lambda *_: 1.0}
    ),
    "the gain corrects the rate": Rule(
        ("noisy", "long", "low rate", "high rate", "transformer"),
        {"controller.rate._corrected": lambda prior, *_: prior},
    ),
    "an ordinary step's KL": Rule(("low rate", "high rate"), {"learning_rate.ordinary_kl": 1e-9}),
    "the KL budget": Rule(("low rate", "high rate"), {"controller.rate.kl_budget": lambda *_: math.inf}),
}


class Result(NamedTuple):
    hours: float
    changes: int
    reversals: int


def simulated(case: Case, without: dict[str, Any], seed: int) -> Result:
    in_code = {name: value for name, value in without.items() if name.startswith("controller.")}
    policy = load_policy(case.policy).changed({key: value for key, value in without.items() if key not in in_code})
    records = Records()

    def decide_on_readings(policy: Any, observation: Observation, *rest: Any) -> Any:
        return decide(policy, case.readings(observation), *rest)

    with ExitStack() as patches:
        patches.enter_context(patch("trimtab.scheduling.control_loop.decide", decide_on_readings))
        for name, value in in_code.items():
            patches.enter_context(patch(name, value))
        if isinstance(case.scenario, ProvingScenario):
            hours = prove(case.scenario, policy, seed, [records])["hours"]
        else:
            hours = simulate(case.scenario, policy, seed, [records])["hours"]
    changes = sum(each.before != each.after for each in records.decisions)
    return Result(hours, changes, sum(reversals(records, knob) for knob in KNOBS))


def reversals(records: Records, knob: str) -> int:
    moves = [(each.step, each.after[knob] - each.before[knob]) for each in records.decisions]
    pairs = pairwise(move for move in moves if move[1])
    return sum(first * second < 0 and later - earlier <= SOON_STEPS for (earlier, first), (later, second) in pairs)


class Results:
    """Makes each run once. A file, if there is one, gets a line for each run, and its runs are not made again."""

    def __init__(self, file: Path | None) -> None:
        self._file = file
        lines = file.read_text().splitlines() if file and file.exists() else []
        self._known = {(case, rule, seed): Result(*result) for case, rule, seed, *result in map(json.loads, lines)}

    def of(self, case: str, rule: str | None, seed: int) -> Result:
        key = case, rule, seed
        if key not in self._known:
            self._known[key] = simulated(CASES[case], RULES[rule].without if rule else {}, seed)
            if self._file:
                with self._file.open("a") as lines:
                    print(json.dumps([*key, *self._known[key]]), file=lines)
        return self._known[key]


def row(rule: str, seeds: range, results: Results) -> list[str]:
    cases = RULES[rule].cases
    pairs = {case: [(results.of(case, None, seed), results.of(case, rule, seed)) for seed in seeds] for case in cases}
    logs = {case: [math.log(without.hours / usual.hours) for usual, without in pairs[case]] for case in cases}
    speed = math.exp(fmean(map(fmean, logs.values())))
    error = speed * math.hypot(*map(stdev, logs.values())) / math.sqrt(len(seeds)) / len(cases)
    sides = list(zip(*(pair for case in cases for pair in pairs[case]), strict=True))
    changes = " / ".join(f"{fmean(run.changes for run in side):.1f}" for side in sides)
    turned = " / ".join(f"{fmean(run.reversals for run in side):.1f}" for side in sides)
    by_case = ", ".join(f"{case} {math.exp(fmean(logs[case])):.2f}" for case in cases)
    return [rule, f"{speed:.3f} ± {error:.3f}", changes, turned, by_case]


def main(
    rules: Annotated[list[str] | None, Argument(help="Parts of the rules' names")] = None,
    out: Annotated[Path | None, Option(help="Keeps each run's result, to go on from after a stop")] = None,
    seeds: Annotated[int, Option(min=2)] = 5,
    first_seed: int = 0,
) -> None:
    results = Results(out)
    chosen = [rule for rule in RULES if not rules or any(part in rule for part in rules)]
    rows = (row(rule, range(first_seed, first_seed + seeds), results) for rule in chosen)
    print_table(["Rule", "Speed with it, over without", "Changes, with / without", "Reversals", "Speed by case"], rows)


if __name__ == "__main__":
    run_command(__doc__, main)
