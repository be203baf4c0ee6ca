"""Migrates a stored `health` of running averages, and its `strain`, to the watchdog's state.

The run keeps its baseline, its best reward, its good step and any collapse. The first release stored neither.
"""

from typing import Any

Stored = dict[str, Any]

EXACT = 1e18
"""The stored best reward is a lower bound already, so it gets as many groups as leave it no error."""
KEPT = ("collapse", "collapse_step", "healthy_step", "healthy_entropy", "doubted_steps")


def to_watchdog(state: Stored) -> Stored:
    signals = dict(state["signals"])
    old = signals.get("health", {})
    strain = signals.pop("strain", {})
    health = {key: old[key] for key in KEPT if key in old}
    health["vitals"] = {"entropy": _entropy(old, strain), "gap": _gap(strain)}
    health["teaching"] = {
        "share": strain.get("taught_share", {}),
        "level": strain.get("taught_level", {}),
        "highest_level": strain.get("highest_taught_share", 0.0),
    }
    if old.get("recent_rewards"):
        health |= {"reward": _reward(old), "extremes": _extremes(old), "excused_at_reward": old["best_reward"]}
    signals["health"] = health
    signals["drift"] = signals.get("drift", {}) | {"schedule_scales": strain.get("schedule_scales", [])}
    return state | {"signals": signals}


def _reward(old: Stored) -> Stored:
    groups = old["groups"]["mean"]
    jitter = old["jitter"]
    recent = [{"mean": mean, "groups": groups} for mean in old["recent_rewards"]]
    return {
        "samples": old["reward"]["samples"],
        "step": old["reward"]["step"],
        "recent": recent,
        "blocks": recent,
        "variance": jitter | {"mean": jitter["mean"] * groups, "step": jitter["samples"]},
        "first": {"mean": old["first_reward"], "groups": groups * min(len(recent), 3)},
        "peak": {"mean": old["best_reward"], "groups": EXACT},
    }


def _extremes(old: Stored) -> Stored:
    floor = dict(old["floor"])
    lowest = floor.pop("reward")
    stuck_sum = lowest * floor["stuck_groups"]
    reward_sum = stuck_sum + old["first_reward"] * (floor["groups"] - floor["stuck_groups"])  # it wasn't stored
    return {"lowest": lowest, "highest": old["top_reward"], "reward_sum": reward_sum, "stuck_sum": stuck_sum, **floor}


def _entropy(old: Stored, strain: Stored) -> Stored:
    average = strain.get("entropy") or old.get("entropy", {})
    first = old.get("first_entropy") or average.get("mean", 0.0)
    usual = old.get("healthy_entropy") or first
    return {"average": average, "lowest": strain.get("lowest_entropy"), "first": first, "usual": usual}


def _gap(strain: Stored) -> Stored:
    return {"lowest": strain.get("lowest_gap")}
