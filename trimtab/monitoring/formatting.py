"""Formats the figures that several commands show."""

NORMAL_QUANTILE_95 = 1.96
WIDEST = 120
"""The most columns in a line of prose."""


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def duration(seconds: float) -> str:
    if seconds < 600:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.2f} h"


def summed_gain(total: float, error: float, measured_steps: int, steps: int, bridged: float | None) -> str:
    """A run's gain, with its 95% interval and what it rests on."""
    margin = NORMAL_QUANTILE_95 * error
    whole = f"{total:+.3f} ({total - margin:+.3f} to {total + margin:+.3f})"
    share = f"{measured_steps:,} of {counted(steps, 'step')}"
    if bridged is None:
        return f"{whole} over {share}"
    return f"{whole}: {total - bridged:+.3f} over {share}, {bridged:+.3f} by the reward"


def latency_formula(decode: dict[str, float]) -> str:
    formula = "{base_ms:.4g} + {per_sequence_ms:.4g} n + {per_kv_token_ms:.4g} kv_tokens"
    hinge = " + {past_knee_ms:.4g} max(0, n - {knee_sequences:g})" if decode["past_knee_ms"] else ""
    return (formula + hinge).format_map(decode)


def with_error(score: float, error: float | None) -> str:
    """A held-out score and its standard error, if it has one."""
    return f"{score:.3f}" if error is None else f"{score:.3f} +/- {error:.3f}"
