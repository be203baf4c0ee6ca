"""Formats numbers and changes for the page."""

from collections.abc import Sequence

from trimtab.monitoring.formatting import counted
from trimtab.records.decision_record import DecisionRecord


def listed(items: Sequence[str]) -> str:
    return " and ".join(filter(None, (", ".join(items[:-1]), *items[-1:])))


def figure(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def percent(share: float) -> str:
    """Formats a share as a signed percentage, and never as -0%."""
    return f"{round(100 * share):+,}%" if round(100 * share) else "0%"


def differences(change: DecisionRecord) -> list[str]:
    return [f"{knob} {change.before[knob]} → {change.after[knob]}" for knob in change.changes]


def steps_of(changes: Sequence[DecisionRecord]) -> str:
    first, last = changes[0].step, changes[-1].step
    return f"step {first}" if first == last else f"steps {first} to {last}"


def shortened(text: str, most: int) -> str:
    """Cuts the middle out of a long text. Both ends are kept, since a response's answer comes last."""
    if len(text) <= most:
        return text
    half = most // 2
    return f"{text[:half]} [… {counted(len(text) - 2 * half, 'character')} left out …] {text[-half:]}"
