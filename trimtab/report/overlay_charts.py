"""Several runs on the same axes."""

from collections.abc import Sequence
from itertools import cycle

from controller.model.fitting import Array
from trimtab.report.comparison import reward_curves
from trimtab.report.figures import RUN_COLOURS, Chart, Clock, Json, ess_range, line
from trimtab.report.held_out_comparison import held_out_charts
from trimtab.report.run import Run
from trimtab.report.series import Bins

MEASURES = {
    "response_tokens_mean": ("Response length", "The mean, in tokens."),
    "learning_rate": ("Learning rate", "As it was applied."),
    "entropy": ("Entropy", "In nats a token."),
    "kl_from_start": ("Distance from the start", "The KL, in nats a token."),
    "staleness_mean": ("Staleness", "The mean, in weight versions."),
    "ess": ("Effective sample size", "Over tokens. 1 is on policy."),
    "noise_scale_groups": ("Gradient noise", "The noise scale, in groups."),
}
KNOBS = {
    "trainers": ("trainers", "Slots that train."),
    "batch_groups": ("batch_groups", "Groups in a step."),
    "max_staleness": ("max_staleness", "The staleness limit, in weight versions."),
    "concurrency": ("concurrency", "Rollouts that a sampler runs at once."),
}


def colours_of(runs: Sequence[Run]) -> dict[str, str]:
    return {run.name: colour for run, colour in zip(runs, cycle(RUN_COLOURS))}


def overlay_sections(runs: Sequence[Run], points: int) -> dict[str, list[Chart]]:
    """The charts that overlay the runs. Real and simulated runs get separate charts, as their clocks are unrelated."""
    colours = colours_of(runs)
    sections = {}
    for simulated, heading in ((False, "Real runs"), (True, "Simulated runs")):
        if alike := [run for run in runs if run.steps and run.simulated == simulated]:
            sections[heading] = held_out_charts(alike, colours, points) + _overlays(alike, colours, points)
    return sections


def _overlays(runs: Sequence[Run], colours: dict[str, str], points: int) -> list[Chart]:
    clock = Clock.until(max(run.elapsed_s for run in runs))

    def columns(field: str) -> list[tuple[Run, Array]]:
        return [(run, run.column(field)) for run in runs if run.has(field)]

    def chart(
        title: str, caption: str, curves: list[tuple[Run, Array]], knob: bool = False, wide: bool = False
    ) -> Chart:
        traces = []
        for run, values in curves:
            bins = Bins(len(values), points)
            pooled, shape = (bins.last(values), "vh") if knob else (bins.mean(values), "linear")
            x = clock.x(bins.last(run.time_s))
            traces.append(line(run.name, x, pooled, colours[run.name], shape=shape, width=2.5 if wide else 1.5))
        layout: Json = clock.layout(rangemode="tozero" if knob else "normal") | {"showlegend": wide}
        if title == MEASURES["ess"][0]:
            layout["yaxis"]["range"] = ess_range(y for trace in traces for y in trace["y"] if y is not None)
        return Chart(title, caption, traces, layout, wide=wide, height=320 if wide else 220)

    charts = [
        chart("Reward", "Smoothed over the same number of groups.", reward_curves(runs), wide=True),
        chart("Simulated progress", "In noise-free steps.", columns("progress"), wide=True),
        *(chart(*words, columns(field), knob=True) for field, words in KNOBS.items()),
        *(chart(*words, columns(field)) for field, words in MEASURES.items()),
    ]
    return [each for each in charts if each.traces]
