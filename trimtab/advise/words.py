"""Formats the result of `advise` for the terminal."""

import textwrap
from typing import Any

from trimtab.advise.diagnosis import NAMES
from trimtab.monitoring.formatting import counted, latency_formula

WIDTH = 110


def report(result: dict[str, Any]) -> str:
    sections = [
        [_wrapped(warning, "Warning: ") for warning in result["warnings"]],
        _timings(result) if result["bottleneck"] else [],
        [_wrapped(finding) for finding in result["findings"]],
        [line for model in result.get("models", []) for line in _curve(model)],
        *(_advice(number, advice) for number, advice in enumerate(result["advice"], 1)),
        _splits(result),
        ["Not known:", *(_wrapped(gap, "  - ") for gap in result["unknown"])],
    ]
    return "\n\n".join("\n".join(lines) for lines in sections if lines)


def one_line(result: dict[str, Any]) -> str:
    if not result["bottleneck"]:
        return " ".join(result["findings"])
    phases = (f"{NAMES[name]} {value:.1f} s" for name, value in result["seconds"].items() if value is not None)
    return f"{result['steps']} steps: {', '.join(phases)} [{result['bottleneck']}]"


def _timings(result: dict[str, Any]) -> list[str]:
    run = ", ".join(filter(None, [result["framework"], result["mode"]]))
    lines = [f"{run}, {counted(result['steps'], 'step')}. On average a step takes {result['step_s']:.1f} s:"]
    for name, value in result["seconds"].items():
        figures = "not timed separately" if value is None else f"{value:8.1f} s {value / result['step_s']:5.0%}"
        lines.append(f"  {NAMES[name]:<20}{figures}")
    return lines


def _splits(result: dict[str, Any]) -> list[str]:
    if not result.get("splits"):
        return []
    lines = ["Predicted step time, with samplers on GPUs of their own:", "  trainers  samplers    step s"]
    for split in result["splits"]:
        is_own = result["mode"] == "asynchronous" and all(split[k] == result[k] for k in ("trainers", "samplers"))
        lines.append("{trainers:10}{samplers:10}{step_s:10.1f}".format_map(split) + ("  yours" if is_own else ""))
    return lines


def _curve(model: dict[str, Any]) -> list[str]:
    if not (curve := model["curve"]):
        return []
    return [
        f"Decode latency of {model['model']!r} in ms, for n running sequences:",
        f"  {latency_formula(curve['decode'])}",
        "  from {points} intervals at n = {sequences[0]:g} to {sequences[1]:g}; ".format_map(curve)
        + f"median error {curve['median_error']:.1%}",
    ]


def _advice(number: int, advice: dict[str, Any]) -> list[str]:
    gains = [
        f"{label} {advice[key]:.2f}x"
        for key, label in (("speedup", "predicted"), ("speedup_limit", "at most"))
        if advice[key] is not None
    ]
    return [
        _wrapped(f"{advice['change']} Speed: {', '.join(gains) or 'not predicted'}.", f"{number}. "),
        _wrapped(advice["why"], "   "),
        *(f"     {setting}" for setting in advice["settings"]),
    ]


def _wrapped(text: str, lead: str = "") -> str:
    indent = " " * len(lead)
    return textwrap.fill(
        text, WIDTH, initial_indent=lead, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )
