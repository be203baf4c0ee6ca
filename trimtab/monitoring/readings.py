"""Extracts the numbers from a step's record. A value that wasn't measured is left out, never reported as zero."""

import math
from collections.abc import Mapping
from typing import Any

from controller.model.latency import LatencyCurve
from trimtab.records.decision_record import DecisionRecord
from trimtab.records.step_record import StepRecord

LEFT_OUT = {"too_long": "too long", "unusable": "unusable", "failed": "failed"}
ALARMS = ("warning", "collapse")
PLATEAUS = ("stalled", "solved")


def readings(record: StepRecord) -> dict[str, float]:
    """A step's numbers by their names in `steps.jsonl`, such as `slot_s/starved`, plus sampler load as `decode/*`."""
    values = dict(vars(record))
    for field, table in vars(record).items():
        if isinstance(table, dict):
            values |= {f"{field}/{name}": value for name, value in table.items()}
    values |= {f"kl_by_lag/{lag}": kl for lag, (_, kl) in record.kl_by_lag.items()}
    values |= _decode(record)
    if record.alarm or record.collapsed is not None:  # or else the watchdog has had nothing to watch
        values |= {f"alarm/{level}": record.alarm == level for level in ALARMS}
        values |= {f"plateau/{kind}": record.plateau == kind for kind in PLATEAUS}
    return {key: float(v) for key, v in values.items() if isinstance(v, int | float) and math.isfinite(v)}


def _decode(record: StepRecord) -> dict[str, float]:
    """The samplers' load. Each entry of the record's `decode` is a sum over engine steps of similar batch size."""
    pools = [pool for pool in record.decode if pool.steps and pool.seconds]
    if not pools:
        return {}
    steps = sum(pool.steps for pool in pools)
    seconds = sum(pool.seconds for pool in pools)
    found = {
        "decode/generated_tokens": sum(pool.sequences for pool in pools),
        "decode/prefill_tokens": sum(pool.prefill_tokens for pool in pools),
        "decode/latency_s": seconds / steps,
        "decode/sequences": sum(pool.sequences / pool.steps * pool.seconds for pool in pools) / seconds,
    }
    if record.kv_capacity_tokens:
        kv_tokens = sum(pool.kv_tokens / pool.steps * pool.seconds for pool in pools) / seconds
        found["decode/kv_usage"] = kv_tokens / record.kv_capacity_tokens
    if record.latency_curve:
        curve = LatencyCurve(**record.latency_curve)
        fitted_s = sum(pool.steps * curve(pool.sequences / pool.steps, pool.kv_tokens / pool.steps) for pool in pools)
        found["decode/fitted_latency_s"] = fitted_s / steps
    return found


def describe_coverage(evaluation: Mapping[str, Any]) -> str:
    """Says what a held-out score left out, or had been trained on. Returns no text if the score is whole."""
    scored = int(evaluation.get("prompts") or 0)
    left_out = {words: int(evaluation[key]) for key, words in LEFT_OUT.items() if evaluation.get(key)}
    clauses = []
    if left_out:
        causes = ", ".join(f"{count:,} {words}" for words, count in left_out.items())
        clauses.append(f"{scored:,} of {scored + sum(left_out.values()):,} prompts: {causes}")
    if trained := evaluation.get("in_training"):
        clauses.append(f"{int(trained):,} of the {scored:,} scored are in the training data")
    if evaluation.get("partial"):
        clauses.append("partial")
    return "; ".join(clauses)


def describe_alarm(record: StepRecord) -> str | None:
    """The watchdog's alarm with its cause, or None if there is none."""
    if not record.alarm:
        return None
    return f"{record.alarm}: {record.alarm_cause}" if record.alarm_cause else record.alarm


def values_in_words(before: float, after: float) -> tuple[str, str]:
    """A setting before and after a change, with enough digits to tell the two apart."""
    if isinstance(before, int) and isinstance(after, int):
        return str(before), str(after)
    digits = next((digits for digits in range(2, 6) if f"{before:.{digits}g}" != f"{after:.{digits}g}"), 6)
    return f"{before:.{digits}g}", f"{after:.{digits}g}"


def describe_change(decision: DecisionRecord) -> str | None:
    """Says what a decision changed and why, using the job file's names. Returns None for a hold."""
    settings = decision.changes.items()
    changes = ", ".join(f"{name} {' -> '.join(values_in_words(*values))}" for name, values in settings)
    gain = decision.predicted_gain
    predicted = "" if gain is None else f"; predicted gain {gain:+.0%}"
    return f"{changes}: {decision.evidence}{predicted} [{decision.reason}]" if changes else None
