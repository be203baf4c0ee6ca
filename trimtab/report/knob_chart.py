"""The knobs over time, one strip each, with every change marked and explained."""

from collections.abc import Sequence

import numpy as np

from controller.model.fitting import Array
from trimtab.records.decision_record import DecisionRecord
from trimtab.report.effects import Effect
from trimtab.report.figures import BLUE, GREY, RED, TEAL, Chart, Clock, Json, dots, label, line
from trimtab.report.run import Run
from trimtab.report.spacing import spaced
from trimtab.report.words import differences, figure, percent, steps_of

STRIPS = ("trainers", "batch_groups", "max_staleness", "concurrency", "episodes", "lending", "learning_rate")
ONLY_IF_MOVED = ("lending", "learning_rate")
VERDICT_MARKS = {
    "helped": (TEAL, "triangle-up", 12),
    "hurt": (RED, "triangle-down", 12),
    "unclear": (GREY, "circle", 8),
    "unmeasured": (GREY, "circle-open", 8),
}
STRIP_PIXELS = 88
TITLE_SHARE = 0.3

Explained = tuple[DecisionRecord, Effect]


def knob_chart(run: Run, clock: Clock, changes: Sequence[Explained], points: int) -> Chart | None:
    values = {knob: _distinct(run.column(knob)) for knob in STRIPS}
    knobs = [knob for knob in STRIPS if len(values[knob]) >= (2 if knob in ONLY_IF_MOVED else 1)]
    if not knobs:
        return None
    traces: list[Json] = []
    layout: Json = clock.layout() | {"hovermode": "closest", "annotations": [], "showlegend": False}
    for number, knob in enumerate(knobs, 1):
        suffix = "" if number == 1 else str(number)
        top = 1 - (number - 1) / len(knobs)
        domain = [max(0.0, top - 1 / len(knobs)), top - TITLE_SHARE / len(knobs)]
        marks = _marks(run, knob, clock, changes)
        highest = max(*values[knob], *marks["y"], 0) or 1  # includes a live run's last change, which no step shows yet
        ticks = {"tickvals": [0, highest], "ticktext": ["0", figure(highest)]}
        layout[f"yaxis{suffix}"] = {"domain": domain, "range": [0, 1.15 * highest], "fixedrange": True, **ticks}
        place = {"xref": "paper", "yref": "paper", "x": 0, "y": domain[1], "xanchor": "left", "yanchor": "bottom"}
        layout["annotations"].append({"text": f"<b>{knob}</b>", "showarrow": False, **place})
        layout["xaxis"]["anchor"] = f"y{suffix}"
        strip = (_setting(run, knob, clock, points), marks)
        traces += [trace | {"yaxis": f"y{suffix}"} for trace in strip]
    caption = "Point at a mark for the reason. ▲ helped, ▼ hurt, ● unclear, ○ not measured." if changes else ""
    return Chart("The knobs", caption, traces, layout, wide=True, height=STRIP_PIXELS * len(knobs) + 50)


def _distinct(values: Array) -> list[float]:
    return np.unique(values[np.isfinite(values)]).tolist()


def _setting(run: Run, knob: str, clock: Clock, points: int) -> Json:
    """A knob's line, with points only where its value changes. A step's value applies from the previous step's end."""
    values = run.column(knob)
    corners = np.flatnonzero(np.diff(values, prepend=np.nan) != 0)
    corners = corners[spaced(len(corners), 2 * points)]
    starts_s = np.concatenate([[0], run.time_s])[corners]
    trace = line(knob, clock.x([*starts_s, run.elapsed_s]), values[[*corners, -1]], BLUE, shape="hv", width=1.5)
    return trace | {"fill": "tozeroy", "fillcolor": "rgba(61,114,224,0.09)", "hoverinfo": "skip"}


def _marks(run: Run, knob: str, clock: Clock, changes: Sequence[Explained]) -> Json:
    marked = [
        (change, effect, value)
        for change, effect in changes
        if knob in change.changes and isinstance(value := change.after[knob], int | float)
    ]
    time_s = run.time_of([change.step for change, _, _ in marked])
    marks = [VERDICT_MARKS[effect.verdict] for _, effect, _ in marked]
    style = {key: [mark[index] for mark in marks] for index, key in enumerate(("color", "symbol", "size"))}
    trace = dots(knob, clock.x(time_s), [value for _, _, value in marked], **style, opacity=1, line={"width": 0})
    texts = [_explanation(change, effect) for change, effect, _ in marked]
    return trace | {"text": texts, "hoverinfo": "text", "cliponaxis": False}


def _explanation(change: DecisionRecord, effect: Effect) -> str:
    gains = [] if change.predicted_gain is None else [f"Predicted {percent(change.predicted_gain)}."]
    if effect.measured:
        what = "the pace" if effect.measure == "pace" else "the gain a second"
        gains.append(f"After {steps_of(effect.changes)}, {what}: {percent(effect.measured.gain)}, {effect.verdict}.")
    heading = label(f"Step {change.step}: {', '.join(differences(change))}")
    return f"<b>{heading}</b><br>{label(f'{change.message or change.reason:.400}', ' '.join(gains))}"
