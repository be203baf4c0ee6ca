"""Implements `trimtab report`: reads the run folders and writes the page."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from controller.judge import Measurement
from trimtab.errors import InputError
from trimtab.records.files import write_whole
from trimtab.report.comparison import races_of
from trimtab.report.effects import Effect
from trimtab.report.findings import recent_bottleneck
from trimtab.report.held_out_comparison import ranking
from trimtab.report.overall import Overall
from trimtab.report.page import render
from trimtab.report.panel import Budget, Panel, panel_of
from trimtab.report.run import Run, load_runs


def report(folders: Sequence[Path], out: Path) -> dict[str, Any]:
    if out.suffix.lower() not in (".html", ".htm"):  # this also stops a typo from overwriting a run's records
        raise InputError(f"--out is {out}, but it should name a file that ends in .html")
    runs = load_runs(folders)
    panels = [panel_of(run, Budget.among(len(runs))) for run in runs]
    races = races_of(runs)
    held_out = ranking(runs)
    verdicts = [*filter(None, [held_out]), *(race.finding for race in races)]
    page = render(panels, verdicts).encode(errors="replace")  # a model can emit half of a surrogate pair
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        write_whole(out, page)  # a browser may be reloading a live run's page
    except OSError as error:
        raise InputError(f"can't write {out}: {error.strerror}") from error
    return {
        "out": str(out.resolve()),
        "bytes": len(page),
        "runs": [_run_result(panel) for panel in panels],
        "comparisons": [asdict(race) | {"finding": race.finding.text} for race in races],
        "held_out": held_out.text if held_out else None,
    }


def describe(result: dict[str, Any]) -> str:
    lines = []
    for run in result["runs"]:
        lines += [run["name"], *(f"  {topic:<13} {text}" for topic, text in run["findings"].items()), ""]
    lines += filter(None, [result["held_out"]])
    lines += [*(each["finding"] for each in result["comparisons"]), f"Wrote {result['out']}"]
    # A run's error message could contain terminal escape codes.
    return "\n".join("".join(each if each.isprintable() else " " for each in line) for line in lines)


def _run_result(panel: Panel) -> dict[str, Any]:
    run = panel.run
    return {
        "name": run.name,
        "run_folder": str(run.path),
        "status": run.status,
        "simulated": run.simulated,
        "steps": run.last_step,
        "time_s": run.elapsed_s,
        "bottleneck": recent_bottleneck(run)[0],
        "findings": dict(panel.findings),
        "warnings": run.warnings,
        "reward_gain": _summed_gain(run),
        "alarms": [spell._asdict() for spell in run.steps.spells],
        "overall": _overall_result(panel.overall),
        "effects": [_effect_result(effect) for effect in panel.effects],
    }


def _effect_result(effect: Effect) -> dict[str, Any]:
    return {
        "steps": [change.step for change in effect.changes],
        "predicted_gain": effect.predicted_gain,
        "predicted": [change.inputs.get("predicted") for change in effect.changes],
        "measure": effect.measure,
        "measured": _measurement(effect.measured),
        "pace": _measurement(effect.pace),
        "verdict": effect.verdict,
    }


def _overall_result(overall: Overall) -> dict[str, Any]:
    return {
        "verdict": overall.verdict,
        "measured": _measurement(overall.measured),
        "pace": _measurement(overall.pace),
        "why_not": overall.why_not,
    }


def _measurement(found: Measurement | None) -> dict[str, float] | None:
    return asdict(found) if found else None


def _summed_gain(run: Run) -> dict[str, Any] | None:
    last = run.steps.latest[-1] if run.steps else None
    if last is None or last.reward_gain_sum is None:
        return None
    return {
        "sum": last.reward_gain_sum,
        "error": last.reward_gain_sum_error,
        "steps": last.reward_gain_steps,
        "bridged": last.reward_gain_bridged,
    }
