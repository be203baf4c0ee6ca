"""Fits a scenario to the step records of a live or simulated run."""

import math
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from controller.model.fitting import Array, fit_relative, solve_nonnegative
from controller.model.latency import LatencyCurve
from controller.signals.costs import DECODE_SHARES, TRAIN_SHARES
from trimtab.config.job import Job
from trimtab.config.profile import Decode, Profile
from trimtab.config.settings import read_settings, validated
from trimtab.errors import InputError
from trimtab.records.record import MissingField
from trimtab.records.recorded_steps import read_run
from trimtab.records.step_record import StepRecord
from trimtab.simulation.calibration.environment import fit_environment
from trimtab.simulation.calibration.phases import fit_phases, response_cap
from trimtab.simulation.scenario import Scenario, scenario_from

FEWEST_STEPS = 4
NEGLIGIBLE_S = 1e-9


def scenario_of_run(path: Path) -> tuple[Scenario, list[str]]:
    """Returns the fitted scenario, and notes on what had to be assumed."""
    return scenario_of_steps(*read_run(path), path)


def scenario_of_steps(summary: dict[str, Any], steps: list[StepRecord], path: Path) -> tuple[Scenario, list[str]]:
    if not any(step.decode for step in steps):
        raise InputError(f"{path} has no timings of engines, so no scenario can be fitted to it")
    whole = [step for step in steps if step.has("decode")]  # of a long run, only a sample is
    try:
        values, notes = _fit(summary if "limits" in summary else _summary_from_job(path, steps), whole, path)
        if len(whole) < len(steps):
            values["target_progress"] *= len(steps) / len(whole)
            notes.append(f"the fit is to a random {len(whole):,} of the run's {len(steps):,} steps")
        if "limits" not in summary:
            notes.append("the run's summary is missing or incomplete, so its limits come from job.toml and its steps")
    except (KeyError, TypeError, MissingField) as error:
        raise InputError(f"{path} has a step or a summary that Trimtab didn't write: {error!r}") from error
    return scenario_from(values, f"the scenario fitted from {path}"), notes


def _summary_from_job(path: Path, steps: list[StepRecord]) -> dict[str, Any]:
    """Rebuilds what calibration needs from a summary, out of the run's other files."""
    settings = read_settings(path / "job.toml")
    if "model" not in settings:
        scenario = scenario_from(settings, str(path / "job.toml"))
        return {"limits": asdict(scenario.limits()), "gpus_per_slot": scenario.profile.gpus_per_slot}
    job = validated(Job, settings | {"start": {}}, str(path / "job.toml"))
    limits = job.limits(steps[-1].trainers + steps[-1].samplers)
    return {
        "limits": asdict(limits) | {"kv_capacity_tokens": steps[-1].kv_capacity_tokens},
        "gpus_per_slot": job.cluster.gpus_per_slot,
        "weight_sync": job.cluster.weight_sync,
    }


def _fit(summary: dict[str, Any], steps: list[StepRecord], path: Path) -> tuple[dict[str, Any], list[str]]:
    limits = summary["limits"]
    if limits["kv_capacity_tokens"] is None:
        raise InputError(
            f"{path} doesn't record the size of the samplers' KV cache, so no scenario can be fitted to it"
        )
    first = steps[0]
    settled = [step for step in steps[1:] if not step.moved]  # the first step pays for warming up
    if sum(step.computed_tokens > 0 for step in settled) < FEWEST_STEPS:
        raise InputError(
            f"{path} is too short to calibrate from: it needs {FEWEST_STEPS} steps that computed a gradient, "
            "not counting the first step or steps with a role move"
        )
    notes: list[str] = []
    max_tokens = response_cap(steps, limits["max_tokens"])
    phases, target_progress = fit_phases(steps, max_tokens, notes)
    per_slot = summary.get("gpus_per_slot", 1)
    profile = _profile(steps, settled, limits, per_slot, notes)
    start = {"batch_groups": first.batch_groups, "max_staleness": first.max_staleness, "concurrency": first.concurrency}
    if first.samplers:
        start["trainers"] = first.trainers
    return {
        "gpus": limits["slots"] * per_slot,
        "max_tokens": max_tokens,
        **{key: limits[key] for key in ("group_size", "max_concurrency", "staleness_ceiling")},
        "target_progress": target_progress,
        "start": start,
        "profile": profile.model_copy(update={"transport": summary.get("weight_sync")}),
        "phase": phases,
        "environment": fit_environment(steps),
    }, notes


def _profile(
    steps: list[StepRecord], settled: list[StepRecord], limits: dict[str, Any], per_slot: int, notes: list[str]
) -> Profile:
    trained = [step for step in settled if step.computed_tokens]
    base_s, sharding_s, token_s = _trainer(trained, notes)
    curve, prefill_s = _sampler(settled)
    load_s = _mean([step.load_s for step in settled])
    lend_s = _mean([step.slot_s["switching"] / step.trainers for step in settled if step.lent])
    moves_s = [step.move_s for step in steps if step.move_s is not None]
    sources = {"all": "fitted: from a run"}
    if not moves_s:
        notes.append("the run made no role move, so move_s is assumed to be one training step")
        sources["move_s"] = "assumed"
    if not lend_s:
        sources |= dict.fromkeys(("wake_s", "sleep_s"), "assumed")
    switch_s = max(0.0, lend_s - load_s) / 2 if lend_s else load_s
    return Profile(
        gpus_per_slot=per_slot,
        min_trainers=limits["min_trainers"],
        kv_capacity_tokens=limits["kv_capacity_tokens"],
        prefill_tokens_per_s=1 / max(prefill_s, NEGLIGIBLE_S),
        train_tokens_per_s=1 / max(token_s, NEGLIGIBLE_S),
        train_base_s=base_s,
        train_sharding_s=sharding_s,
        publish_s=_mean([step.publish_s for step in trained]),
        load_s=load_s,
        wake_s=switch_s,
        sleep_s=switch_s,
        move_s=_mean(moves_s or [step.train_s for step in trained]),
        reward_s=_mean([step.reward_s for step in settled]),
        decode=Decode.of(curve),
        sources=sources,
    )


def _trainer(steps: list[StepRecord], notes: list[str]) -> list[float]:
    ranks, tokens, seconds = np.array([[one.trainers, one.computed_tokens, one.train_s] for one in steps]).T
    if len(set(ranks)) == 1:
        notes.append("the number of trainers never changed, so the run can't show how training scales with it")
    # A step on one slot needs no collectives. Their cost can be fitted only if the run has both kinds of step.
    sharded = (ranks > 1) & (ranks.min() == 1)
    ones = np.ones(len(steps))
    return _unbiased(np.column_stack([ones, sharded, tokens / ranks]), seconds, ones, TRAIN_SHARES)


def _sampler(steps: list[StepRecord]) -> tuple[LatencyCurve, float]:
    readings = [each for step in steps for each in step.decode if each.seconds > 0]
    features = np.array([(each.steps, each.sequences, each.kv_tokens, each.prefill_tokens) for each in readings], float)
    seconds = np.array([each.seconds for each in readings])
    weights = np.sqrt([each.steps for each in readings])
    base_s, sequence_s, kv_token_s, prefill_s = _unbiased(features, seconds, weights, DECODE_SHARES)
    return LatencyCurve(base_s, sequence_s, kv_token_s), prefill_s


def _unbiased(features: Array, seconds: Array, weights: Array, usual_shares: tuple[float, ...]) -> list[float]:
    """Fits nonnegative coefficients such that `features @ coefficients` predicts `seconds`.

    A run that hardly varies determines the total time but not its terms, so the terms are pulled toward `usual_shares`,
    more strongly when timings are noisy. The result is scaled to match the total, since slow outliers are a real cost.
    """
    rows = features / seconds[:, None]
    weights = weights / weights.sum()
    scatter = weights @ np.minimum((rows @ fit_relative(features, seconds, weights) - 1) ** 2, 0.25)
    typical = weights @ rows
    gram = (rows.T * weights) @ rows + scatter * np.diag(typical**2)
    coefficients = solve_nonnegative(gram, typical * (1 + scatter * np.array(usual_shares)))
    return [float(value) for value in coefficients * seconds.sum() / (features @ coefficients).sum()]


def _mean(values: Sequence[float | None]) -> float:
    known = [value for value in values if value is not None and math.isfinite(value)]
    return sum(known) / len(known) if known else 0.0
