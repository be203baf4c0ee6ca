"""The charts of a run whose x axis is not time: the latency curve, the distribution of lag, and ESS against lag."""

import numpy as np

from controller.model.fitting import Array, fit_relative
from controller.model.latency import LatencyCurve, fit_latency
from trimtab.report.figures import AMBER, BLUE, TEAL, VIOLET, Chart, Json, dots, ess_range, faded, line, numbers
from trimtab.report.run import Run
from trimtab.report.spacing import spaced
from trimtab.report.words import figure

FEWEST_POINTS = 4
CONTEXT_COLOURS = (TEAL, BLUE, AMBER)


def latency_chart(run: Run, points: int) -> Chart | None:
    readings = run.steps.decode.as_array()[:, 1:]
    usable = np.flatnonzero((readings[:, 4] > 0) & (readings[:, 1] > 0))
    if len(usable) < FEWEST_POINTS:
        return None
    # Sample at random. A step has one reading for each batch size, so a fixed stride could always pick the same size.
    sums = readings[np.random.default_rng(0).permutation(usable)[:points]]
    per_step = sums / sums[:, :1]
    sequences = per_step[:, 1]
    kv_tokens = per_step[:, 2]
    seconds = _without_prefill(per_step)
    curve = fit_latency(sequences, kv_tokens, seconds)
    contexts = kv_tokens / sequences
    traces = []
    thirds = np.array_split(np.argsort(contexts), len(CONTEXT_COLOURS))
    for third, colour in zip(thirds, CONTEXT_COLOURS, strict=True):
        context = float(np.median(contexts[third]))
        name = f"{figure(context)} tokens"
        span = np.linspace(sequences[third].min(), sequences[third].max(), 30)
        cloud = dots(name, numbers(sequences[third]), 1e3 * seconds[third], color=faded(colour, 0.4), size=5)
        fitted = line(name, numbers(span), 1e3 * curve(span, span * context), colour)
        traces += [cloud | {"showlegend": False, "legendgroup": colour}, fitted | {"legendgroup": colour}]
    error = np.median(np.abs(curve(sequences, kv_tokens) / seconds - 1))
    caption = f"Coloured by context length. The fit is {_formula(curve)} ms, with a median error of {error:.0%}."
    # Cut the axis near the 98th percentile, or a few long pauses would flatten the curve.
    top_ms = 1.15e3 * float(max(np.quantile(seconds, 0.98), curve(sequences, kv_tokens).max()))
    layout = _axes("running sequences", ticksuffix=" ms", range=[0, top_ms])
    return Chart("Decode latency", caption, traces, layout, over_time=False)


def lag_charts(run: Run) -> list[Chart]:
    _, all_lags, tokens, ess = run.steps.lags.as_array().T
    measured = (tokens > 0) & (ess > 0)
    if not measured.any():
        return []
    trained_lags = np.unique(all_lags).astype(int).tolist()
    shares = numbers(tokens[all_lags == lag].sum() / tokens.sum() for lag in trained_lags)
    unit = "rollouts" if run.simulated else "tokens"
    bars = {"type": "bar", "name": unit, "x": trained_lags, "y": shares, "marker": {"color": faded(VIOLET, 0.85)}}
    lags = np.unique(all_lags[measured]).astype(int).tolist()
    at_each_lag = (measured & (all_lags == lag) for lag in lags)
    ess_means = np.array([np.average(ess[rows], weights=tokens[rows]) for rows in at_each_lag])
    cost = line("ESS", numbers(lags), ess_means, TEAL) | {"mode": "lines+markers"}
    share_axes = _axes("lag, in weight versions", tickformat=".0%")
    ess_axes = _axes("lag, in weight versions", range=ess_range(ess_means.tolist()))
    for axes in (share_axes, ess_axes):
        axes["xaxis"]["tickvals"] = [lags[index] for index in spaced(len(lags), 12)]
    return [
        Chart("Lag", f"The share of trained {unit} at each lag.", [bars], share_axes, over_time=False),
        Chart("ESS against lag", "The mean effective sample size at each lag.", [cost], ess_axes, over_time=False),
    ]


def _without_prefill(per_step: Array) -> Array:
    """Each reading's time per engine step, less the fitted time of the prefill that it includes."""
    seconds = per_step[:, 4]
    prefill_token_s = fit_relative(per_step[:, :4], seconds)[3]
    return np.maximum(seconds - prefill_token_s * per_step[:, 3], 0.1 * seconds)


def _formula(curve: LatencyCurve) -> str:
    terms = {
        "": curve.base_s,
        " n": curve.per_sequence_s,
        " kv_tokens": curve.per_kv_token_s,
        f" max(0, n - {figure(curve.knee_sequences)})": curve.past_knee_s,
    }
    return " + ".join(f"{1e3 * seconds:.3g}{name}" for name, seconds in terms.items() if seconds)


def _axes(x_title: str, **yaxis: object) -> Json:
    return {
        "xaxis": {"title": {"text": x_title, "font": {"size": 12}}},
        "yaxis": yaxis,
        "hovermode": "closest",
        "margin": {"b": 44},
    }
