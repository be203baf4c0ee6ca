"""Extracts the numbers from a step's record. A value that wasn't measured is left out, never reported as zero."""

import math
from collections.abc import Mapping
from typing import Any

from controller.model.latency import LatencyCurve

NESTED = ("slot_s", "ledger", "latency_curve", "rewards", "loss_metrics", "eval")
LEFT_OUT = {"too_long": "too long", "unusable": "unusable", "failed": "failed"}


def readings(record: dict[str, Any]) -> dict[str, float]:
    """A step's numbers by their names in `steps.jsonl`, such as `slot_s/starved`, plus sampler load as `decode/*`."""
    nested = {f"{key}/{name}": value for key in NESTED for name, value in (record.get(key) or {}).items()}
    kl_by_lag = {f"kl_by_lag/{lag}": kl for lag, (_, kl) in (record.get("kl_by_lag") or {}).items()}
    values = record | nested | kl_by_lag | _decode(record)
    return {key: float(v) for key, v in values.items() if isinstance(v, int | float) and math.isfinite(v)}


def _decode(record: dict[str, Any]) -> dict[str, float]:
    """The samplers' load. Each entry of the record's `decode` is a sum over engine steps of similar batch size."""
    pools = [pool for pool in record.get("decode") or () if pool["steps"] and pool["seconds"]]
    if not pools:
        return {}
    steps, seconds = (sum(pool[key] for pool in pools) for key in ("steps", "seconds"))

    def mean_over_time(key: str) -> float:
        return sum(pool[key] / pool["steps"] * pool["seconds"] for pool in pools) / seconds

    found = {
        "decode/generated_tokens": sum(pool["sequences"] for pool in pools),
        "decode/prefill_tokens": sum(pool["prefill_tokens"] for pool in pools),
        "decode/latency_s": seconds / steps,
        "decode/sequences": mean_over_time("sequences"),
    }
    if capacity := record.get("kv_capacity_tokens"):
        found["decode/kv_usage"] = mean_over_time("kv_tokens") / capacity
    if fit := record.get("latency_curve"):
        curve = LatencyCurve(**fit)
        fitted_s = (p["steps"] * curve(p["sequences"] / p["steps"], p["kv_tokens"] / p["steps"]) for p in pools)
        found["decode/fitted_latency_s"] = sum(fitted_s) / steps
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


def changed_knobs(decision: dict[str, Any]) -> dict[str, tuple[int, int]]:
    """Each knob that a decision moved, with its values before and after."""
    after = decision["after"]
    return {knob: (before, after[knob]) for knob, before in decision["before"].items() if before != after[knob]}


def changed_settings(decision: dict[str, Any]) -> dict[str, tuple[float, float]]:
    """As `changed_knobs`, and also the learning rate, if the decision gave it a new target."""
    rate = decision.get("rate_change")
    return {**changed_knobs(decision), **({"learning_rate": (rate["before"], rate["after"])} if rate else {})}


def reasons_of(decision: dict[str, Any]) -> str:
    """The measurements behind a change of the knobs and of the learning rate. One that they share is given once."""
    messages = [decision.get("message"), (decision.get("rate_change") or {}).get("message")]
    return "; ".join(dict.fromkeys(clause for message in filter(None, messages) for clause in message.split("; ")))


def value_in_words(value: float) -> str:
    return str(value) if isinstance(value, int) else f"{value:.2g}"


def describe_change(decision: dict[str, Any]) -> str | None:
    """Says what a decision changed and why, using the job file's names. Returns None for a hold."""
    settings = changed_settings(decision).items()
    changes = ", ".join(f"{name} {' -> '.join(map(value_in_words, values))}" for name, values in settings)
    gain = decision["predicted_gain"]
    predicted = "" if gain is None else f"; predicted gain {gain:+.0%}"
    return f"{changes}: {reasons_of(decision)}{predicted} [{decision['reason']}]" if changes else None
