"""Builds Plotly figures as JSON, because `plotly.graph_objects` would spend seconds validating them."""

import html
import math
import textwrap
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from controller.model.fitting import Array

BLUE = "#3d72e0"
TEAL = "#14a38b"
AMBER = "#eda52f"
RED = "#e2574c"
VIOLET = "#9367d8"
GREY = "#8d97a6"
RUN_COLOURS = (BLUE, AMBER, TEAL, RED, VIOLET, "#38b0de", "#d968a9", "#8ba832", "#a9744f", GREY)
HOVER_COLUMNS = 64

Json = dict[str, Any]


@dataclass(frozen=True)
class Chart:
    title: str
    caption: str
    traces: list[Json]
    layout: Json
    over_time: bool = True
    """Whether the x axis is time. A run's charts over time zoom together."""
    wide: bool = False
    height: int = 250

    @property
    def figure(self) -> Json:
        return {"data": self.traces, "layout": self.layout}


class Clock(NamedTuple):
    """The time axis."""

    unit: str
    unit_s: float
    end_s: float

    @classmethod
    def until(cls, end_s: float) -> "Clock":
        if end_s < 600:
            return cls("s", 1, end_s)
        return cls("min", 60, end_s) if end_s < 7200 else cls("h", 3600, end_s)

    def x(self, seconds: Iterable[float]) -> list[float | None]:
        return numbers((each / self.unit_s for each in seconds), digits=6)

    def layout(self, **yaxis: Any) -> Json:
        span = [0, 1.01 * self.end_s / self.unit_s or 1]
        xaxis = {"range": span, "ticksuffix": f" {self.unit}", "hoverformat": ".4~r"}
        return {"xaxis": xaxis, "yaxis": yaxis, "hovermode": "x unified"}


def numbers(values: Iterable[float], digits: int = 4) -> list[float | None]:
    """Rounds values to the digits that a chart can show. A missing value becomes None."""
    return [float(f"{value:.{digits}g}") if math.isfinite(value) else None for value in values]


def label(*lines: str) -> str:
    """Wraps and escapes text for a Plotly label. Plotly reads labels as a subset of HTML that includes hyperlinks."""
    wrapped = (part for line in lines for part in textwrap.wrap(line, HOVER_COLUMNS))
    return "<br>".join(html.escape(part, quote=False) for part in wrapped)


def line(name: str, x: list[float | None], y: Array, colour: str, **style: Any) -> Json:
    values = numbers(y, digits=5)
    lone = sum(value is not None for value in values) == 1
    return {
        "type": "scatter",
        "mode": "markers" if lone else "lines",
        "name": label(name),
        "x": x,
        "y": values,
        "connectgaps": True,
        "line": {"color": colour, "width": 2, **style},
    }


def dots(name: str, x: list[float | None], y: Iterable[float], **marker: Any) -> Json:
    return {"type": "scatter", "mode": "markers", "name": label(name), "x": x, "y": numbers(y, 5), "marker": marker}


def error_bars(errors: Iterable[float | None], colour: str) -> Json:
    sizes = numbers(math.nan if error is None else error for error in errors)
    return {"error_y": {"array": sizes, "color": colour, "thickness": 1, "width": 2}}


def filled_to_previous(colour: str) -> Json:
    """Makes a line the upper edge of a band, whose lower edge is the line before it."""
    return {"fill": "tonexty", "fillcolor": faded(colour, 0.18)}


def ess_range(values: Iterable[float]) -> list[float]:
    """The range of an ESS axis. It spans at least 0.1, or an ESS of 0.9998 would look like a collapse."""
    lowest = min(0.9, min(values, default=1.0) - 0.02)
    return [lowest, 1 + (1 - lowest) / 20]


def faded(colour: str, opacity: float) -> str:
    red, green, blue = bytes.fromhex(colour[1:])
    return f"rgba({red},{green},{blue},{opacity})"
