"""Implements `plan`, `calibrate`, `simulate` and `compare`: reads their files and returns their results."""

import math
import os
import sys
from collections.abc import Iterable
from contextlib import closing
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from controller.adaptation import adapted
from controller.policy import Policy
from trimtab.config.job import LOOPBACK, Monitor, load_job
from trimtab.config.policy_file import check_policy, load_policy, policy_warnings, starting_values
from trimtab.config.settings import as_toml, read_settings, validated, with_overrides
from trimtab.errors import InputError, RunError
from trimtab.monitoring.monitors import Monitors
from trimtab.monitoring.playback import Playback
from trimtab.monitoring.terminal import Terminal
from trimtab.records.files import check_replaceable, write_sealed
from trimtab.records.run_folder import RunFolder, choose_folder
from trimtab.records.step_record import StepRecord
from trimtab.scheduling.control_loop import Listener
from trimtab.scheduling.ledger import Ledger
from trimtab.simulation import compare as comparing
from trimtab.simulation import simulate as simulating
from trimtab.simulation.calibration.run import scenario_of_run
from trimtab.simulation.calibration.table import curve_of_table
from trimtab.simulation.planning.cluster_size import Constraints, at_best_width, whole_plan
from trimtab.simulation.scenario import ProvingScenario, Scenario, is_job, load_scenario, scenario_from

MOST_EQUAL_SHARE = 0.9
"""Beyond this, a run that replaces equal groups stops waiting for a full batch."""
MOST_JOBS = 8
"""`compare` has no more searches than this to run side by side."""
SPEED_WHEN_SERVING = 60.0
"""The default playback speed with `--port`. At full speed a simulation would end before its first scrape."""


def plan(
    source: Path,
    overrides: Iterable[str],
    gpus: int | None = None,
    response_tokens: float | None = None,
    budget_gpu_hours: float | None = None,
    deadline_hours: float | None = None,
    equal_share: float | None = None,
    out: Path | None = None,
) -> dict[str, Any]:
    numbers = {"--response-tokens": response_tokens, "--budget": budget_gpu_hours, "--deadline": deadline_hours}
    for flag, number in numbers.items():
        if number is not None and not 0 < number < math.inf:
            raise InputError(f"{flag} is {number:g}, but it should be above 0")
    if equal_share is not None and not 0 <= equal_share <= MOST_EQUAL_SHARE:
        raise InputError(f"--equal-share is {equal_share:g}, but it should be from 0 to {MOST_EQUAL_SHARE}")
    overrides = list(overrides)
    constraints = Constraints(budget_gpu_hours, deadline_hours)
    if not source.is_dir() and is_job(read_settings(source, overrides)):
        from trimtab.simulation.planning.job_scenario import Given, plan_job
        from trimtab.simulation.planning.planned_job import check_is_new, write_planned

        job = load_job(source, overrides)
        if out:
            check_is_new(out)
        result = plan_job(job, Given(gpus, response_tokens, equal_share), constraints)
        if out:
            result |= {"job": str(out), "changes": write_planned(job, result["best"], result["yours"], out)}
        return result
    if out:
        raise InputError(f"--out writes a job, and {source} is none; `trimtab tune` turns a run into starting values")
    if response_tokens:
        raise InputError(f"--response-tokens is for a job, and {source} has its own lengths")
    if equal_share is not None:
        raise InputError(f"--equal-share is for a job, and {source} has its own zero_advantage_share")
    if gpus:
        overrides.append(f"gpus={gpus}")
    if source.is_dir():
        fitted, notes = scenario_of_run(source)
        for note in notes:
            print(f"Note: {note}.", file=sys.stderr)
        scenario = scenario_from(with_overrides(fitted.model_dump(), overrides), str(source))
    else:
        scenario = _with_known_lengths(source, overrides, "plan")
    return whole_plan(scenario, constraints, keeps_slots=not any(constraints))


def calibrate(source: Path, out: Path, batch: str, latency: str, kv_tokens: str | None) -> dict[str, Any]:
    if source.is_dir():
        scenario, notes = scenario_of_run(source)
        heading = "".join(f"# {line}.\n" for line in ["Fitted from a run by `trimtab calibrate`", *notes])
        text = heading + as_toml(scenario)
        result = {"decode": scenario.profile.decode.model_dump(), "phases": len(scenario.phase), "notes": notes}
    else:
        curve, result = curve_of_table(source, batch, latency, kv_tokens)
        text = "# Fitted from a table by `trimtab calibrate`. Use it as a profile's `decode`.\n" + as_toml(curve)
    if out.resolve() == source.resolve() or (source.resolve() in out.resolve().parents and out.exists()):
        raise InputError(f"--out {out} would overwrite the input; choose another file")
    check_replaceable(out, "calibrate", "# Fitted from a ")
    write_sealed(out, text)
    return result | {"out": str(out)}


def simulate(
    path: Path,
    overrides: Iterable[str],
    policy_name: str,
    seed: int,
    out: Path | None,
    *,
    port: int | None = None,
    host: str | None = None,
    speed: float | None = None,
) -> dict[str, Any]:
    scenario = load_scenario(path, overrides)
    policy = load_policy(policy_name)
    check_policy(policy, scenario.limits())
    settings = validated(Monitor, {"port": port, "host": LOOPBACK if host is None else host}, "the command line")
    if speed is None and port:
        speed = SPEED_WHEN_SERVING
    terminal = Terminal(every_step=speed is not None)
    policy, notes = adapted(policy, scenario.setting(), scenario.limits())
    for warning in (*policy_warnings(policy, scenario.limits()), *notes, *simulating.check_job(scenario)):
        terminal.say(f"warning: {warning}")
    if start := starting_values(policy, scenario.learning_rate):
        terminal.say(start)
    with closing(Monitors(settings, terminal.say)) as monitors:
        playback = Playback(speed)
        folder = RunFolder(choose_folder(out, path.stem), scenario, policy)
        monitors.start(folder.path, scenario.model_dump())
        failure = None
        try:
            with terminal:
                listeners: list[Listener] = [playback, folder, terminal, monitors]
                summary = simulating.simulate(scenario, policy, seed, listeners, terminal.say, partial(_record, folder))
        except KeyboardInterrupt:
            summary = _unfinished("interrupted", playback.last_step, scenario, seed)
        except (InputError, RunError) as error:
            failure = error
            summary = _unfinished("failed", playback.last_step, scenario, seed) | {"error": str(error)}
    summary = folder.close({"updates": summary["steps"], "rollbacks": 0} | summary | {"warnings": terminal.warnings})
    if failure:
        raise failure
    return summary


def _record(folder: RunFolder, point: dict[str, Any]) -> None:
    """Add a point of a job's held-out curve to `evals.jsonl`."""
    step = point["steps"]
    scores = {"reward_mean": point["reward"], "prompts": point["prompts"]}
    folder.append("evals", {"step": step, "time_s": 3600 * point["hours"], "last_step": step, **scores})


def _unfinished(status: str, last_step: StepRecord | None, scenario: Scenario, seed: int) -> dict[str, Any]:
    return {
        "status": status,
        "simulated": True,
        "steps": last_step.step if last_step else 0,
        "wall_s": last_step.time_s if last_step else 0.0,
        "role_moves": last_step.role_moves if last_step else 0,
        "groups": last_step.ledger if last_step else Ledger().counts(),
        "gpus_per_slot": scenario.profile.gpus_per_slot,
        "limits": asdict(scenario.limits()),
        "seed": seed,
    }


def compare(path: Path, overrides: Iterable[str], policy_name: str, seed: int) -> dict[str, Any]:
    scenario = _with_known_lengths(path, overrides, "compare")
    policy = load_policy(policy_name)
    jobs = min(len(os.sched_getaffinity(0)), MOST_JOBS)
    result = comparing.compare(scenario, policy, seed, Terminal().say, jobs)
    wider = scenario if _counts_slots(policy) else at_best_width(scenario)
    if wider.profile == scenario.profile:
        return result | {"wider": None}
    run = simulating.simulate(wider, policy, seed)
    return result | {"wider": {key: run[key] for key in ("gpus_per_slot", "hours", "gpu_hours")}}


def _with_known_lengths(path: Path, overrides: Iterable[str], command: str) -> Scenario:
    scenario = load_scenario(path, overrides)
    if isinstance(scenario, ProvingScenario):
        raise InputError(
            f"{path} names a job, whose lengths only a run can show; run `trimtab simulate` on it, make a scenario "
            f"from that run with `trimtab calibrate`, and give that to `trimtab {command}`"
        )
    return scenario


def _counts_slots(policy: Policy) -> bool:
    """Whether the policy was written for slots of the scenario's own width."""
    trainers = policy.trainers
    scripted = [move.trainers for move in policy.script]
    counts = trainers.value, trainers.min, trainers.max, policy.start.trainers, policy.objective.max_slots, *scripted
    return any(counts) or bool(policy.logic or policy.learned)
