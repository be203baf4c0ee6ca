"""A run's charts over time. A chart is None if the records lack its data."""

from collections.abc import Iterable

import numpy as np

from controller.model.fitting import Array
from trimtab.monitoring.formatting import NORMAL_QUANTILE_95
from trimtab.report import figures
from trimtab.report.figures import AMBER, BLUE, GREY, RED, TEAL, VIOLET, Chart, Clock, Json, faded, label, line
from trimtab.report.run import Run
from trimtab.report.scores import comparable_evaluations, coverage, starting_reward
from trimtab.report.series import Bins, smoothed_reward, window_groups
from trimtab.report.spacing import spaced
from trimtab.report.step_table import SLOT_STATES

STATE_COLOURS = {
    "training": BLUE,
    "starved": RED,
    "syncing": VIOLET,
    "switching": GREY,
    "blocked": AMBER,
    "generating": TEAL,
}
"""In stacking order, from the bottom: the trainers' states, the states of both roles, and the samplers' states."""
EVENTS_MARKED = 50


class TimeCharts:
    def __init__(self, run: Run, points: int) -> None:
        self._run = run
        self._points = points
        self._bins = Bins(len(run.steps), points)
        events_s = [each.time_s for each in run.evaluations] + [each.time_s for each in run.faults]
        self.clock = Clock.until(max([run.elapsed_s, *events_s]))
        self._x = self.clock.x(self._bins.last(run.time_s))

    def step_axis(self, marked: Iterable[int]) -> Json:
        """What the page needs to draw the charts against steps: where on the clock each point's step and each of these
        steps ended."""
        run = self._run
        steps = np.unique([0, *self._bins.last(run.column("step")), *(step for step in marked if step < run.last_step)])
        return {"x": self.clock.x(run.time_of(steps)), "step": steps.tolist()}

    def learning(self) -> Chart | None:
        run = self._run
        if run.has("reward_mean"):
            groups = window_groups(run)
            smoothed = line("smoothed", self._x, self._bins.last(smoothed_reward(run, groups)), BLUE, width=2.5)
            traces = [
                *self._mean("reward_mean", "each step", faded(BLUE, 0.35), width=1),
                smoothed | {"connectgaps": not run.reward_changes},  # a line across one would look like learning
                *self._held_out(),
            ]
            caption = f"The mean of each step, and the mean of the last {groups:,} groups trained."
            caption += " A held-out score's bar is its standard error." if run.evaluations else ""
            return Chart("Reward", caption, traces, self._with_events(self.clock.layout()))
        traces = [line("progress", self._x, self._bins.last(run.column("progress")), BLUE, width=2.5)]
        caption = "In noise-free steps. A simulation has no reward."
        return Chart("Simulated progress", caption, traces, self.clock.layout()) if run.has("progress") else None

    def gain(self) -> Chart | None:
        """Where a resume changed the reward, the chart starts from there."""
        run = self._run
        if not run.has("reward_gain_sum"):
            return None
        comparable = np.where(run.column("step") > max(run.reward_changes, default=0), 1, np.nan)
        total = self._bins.last(run.column("reward_gain_sum") * comparable)
        margin = NORMAL_QUANTILE_95 * self._bins.last(run.column("reward_gain_sum_error"))
        edge = {"showlegend": False, "hoverinfo": "skip", "mode": "lines"}
        traces = [
            line("low", self._x, total - margin, TEAL, width=0) | edge,
            line("high", self._x, total + margin, TEAL, width=0) | edge | figures.filled_to_previous(TEAL),
            line("summed gain", self._x, total, TEAL, width=2.5),
        ]
        if (first := starting_reward(run)) is not None:
            rise = smoothed_reward(run, window_groups(run)) * comparable - first
            traces.append(line("training", self._x, self._bins.last(rise), BLUE, width=1.5))
        covered = int(np.nan_to_num(run.column("reward_gain_steps")[-1]))
        caption = f"Rises since the start. The sum covers {covered:,} of {run.last_step:,} steps, with a 95% band."
        if np.isfinite(run.column("reward_gain_bridged")[-1]):
            caption += " The training reward's rise bridges its gaps."
        layout = self._with_events(self.clock.layout(rangemode="tozero"))
        return Chart("Measured gain", caption, traces + self._held_out_rise(), layout)

    def distance(self) -> Chart | None:
        run = self._run
        known = np.flatnonzero(np.isfinite(run.column("kl_from_start")))
        if not len(known):
            return None
        known = known[spaced(len(known), self._points)]
        x = self.clock.x([0.0, *run.time_s[known]])
        trace = line("KL", x, np.array([0.0, *run.column("kl_from_start")[known]]), VIOLET) | {"mode": "lines+markers"}
        caption = "The KL from the starting model, in nats a token."
        return self._chart("Distance from the start", caption, [trace], rangemode="tozero")

    def lengths(self) -> Chart | None:
        traces = self._mean("response_tokens_mean", "tokens", TEAL)
        cut_off = self._run.column("cut_off_share")
        caption = "The mean of each step, in tokens."
        if (cut_off > 0).any():
            caption += f" On average, {np.nanmean(cut_off):.1%} of a step's responses reached max_tokens."
        return self._chart("Response length", caption, traces, rangemode="tozero")

    def turns(self) -> Chart | None:
        run = self._run
        traces = self._mean("turns_mean", "turns", TEAL)
        calls = run.column("tool_calls")
        if np.nansum(calls):
            failed = self._bins.ratio(run.column("tool_errors"), calls)
            traces.append(line("share of tool calls that failed", self._x, failed, RED))
        if np.nansum(run.column("forked_share")):
            traces += self._mean("forked_share", "share of episodes whose history forked", AMBER)
        return self._chart("Turns", "The model's replies in an episode.", traces, rangemode="tozero")

    def waits(self) -> Chart | None:
        traces = [
            *self._pooled("environment_wait_max_s", "longest", faded(AMBER, 0.4), "highest", width=1),
            *self._mean("environment_wait_s", "mean", AMBER),
        ]
        caption = "The seconds for which an episode waited for its environment in all."
        return self._chart("Waits", caption, traces, rangemode="tozero")

    def slots(self) -> Chart | None:
        run = self._run
        traces = []
        x = self.clock.x([0.0, *self._bins.last(run.time_s)])
        booked = {state: run.column(f"slot_s/{state}") for state in SLOT_STATES}
        if not (total := sum(np.nansum(values) for values in booked.values())):
            return None
        for state, colour in STATE_COLOURS.items():
            slots = np.nan_to_num(self._bins.ratio(booked[state], run.interval_s))
            name = f"{state} {np.nansum(booked[state]) / total:.0%}"
            area = line(name, x, _from_zero(slots), colour, width=0, shape="vh")
            hover = f"{state} %{{y:.1f}}<extra></extra>"
            traces.append(area | {"stackgroup": "slots", "fillcolor": faded(colour, 0.85), "hovertemplate": hover})
        caption = "Slots by state. A starved trainer has no batch, and a blocked sampler has no rollouts."
        layout = self._with_events(self.clock.layout(rangemode="tozero"))
        return Chart("Where the time went", caption, traces, layout, wide=True)

    def throughput(self) -> Chart | None:
        run = self._run
        bins = Bins(len(run.steps), min(self._points, max(len(run.steps) // 4, 20)))  # single steps come in bursts
        rate = bins.ratio(run.groups, run.interval_s)
        traces = [line("groups", self.clock.x(bins.last(run.time_s)), rate, BLUE)] if np.isfinite(rate).any() else []
        return self._chart("Throughput", "Groups trained a second.", traces, rangemode="tozero")

    def goodput(self) -> Chart | None:
        run = self._run
        traces = []
        if run.has("measured_goodput"):
            earned = run.column("measured_goodput") * (run.column("taught_groups") > 0)
            name = "simulated" if run.simulated else "measured"
            traces.append(line(name, self._x, self._bins.mean(earned), BLUE, width=1.5))
        traces += self._mean("predicted_goodput", "predicted", AMBER)
        return self._chart(
            "Goodput", "The controller's own estimate, in noise-free steps a second.", traces, rangemode="tozero"
        )

    def staleness(self) -> Chart | None:
        traces = [
            *self._pooled("max_staleness", "limit", GREY, "highest", dash="dot", shape="vh", width=1.5),
            *self._pooled("staleness_max", "oldest", faded(VIOLET, 0.4), "highest", width=1),
            *self._mean("staleness_mean", "mean", VIOLET),
        ]
        return self._chart("Staleness", "The age of trained groups, in weight versions.", traces, rangemode="tozero")

    def ess(self) -> Chart | None:
        traces = [
            *self._pooled("sequence_ess", "by sequence", faded(TEAL, 0.4), "lowest", width=1),
            *self._pooled("ess", "by token", TEAL, "lowest"),
        ]
        span = figures.ess_range(value for trace in traces for value in trace["y"] if value is not None)
        caption = "1 is on policy. The lower it is, the less each group teaches."
        return self._chart("Effective sample size", caption, traces, range=span)

    def noise(self) -> Chart | None:
        if not (noise := self._mean("noise_scale_groups", "noise scale", AMBER)):
            return None
        traces = [*noise, *self._pooled("batch_groups", "batch", BLUE, "last", shape="vh")]
        caption = "Both are in groups. Once the batch is far above the noise scale, a larger batch adds little."
        bounds = self._bins.mean(self._run.column("noise_is_lower_bound")) > 0.5
        if bounds.any():
            scales = self._bins.mean(self._run.column("noise_scale_groups"))[bounds]
            x = self.clock.x(self._bins.last(self._run.time_s)[bounds])
            traces.append(figures.dots("at least", x, scales, color=AMBER, symbol="triangle-up"))
        return self._chart("Gradient noise against the batch", caption, traces, rangemode="tozero")

    def entropy(self) -> Chart | None:
        caption = "The sampler's, in nats a token. A steep rise or fall with no gain in reward is a sign of collapse."
        return self._chart("Entropy", caption, self._mean("entropy", "entropy", VIOLET), rangemode="tozero")

    def drift(self) -> Chart | None:
        traces = [
            *self._mean("kl", "KL", VIOLET),
            *self._mean("masked_share", "masked", RED, width=1),
            *self._mean("truncated_share", "truncated", AMBER, width=1),
        ]
        caption = "The KL from sampler to trainer in nats a token, and the shares of tokens that the loss cut back."
        return self._chart("Drift", caption, traces, rangemode="tozero")

    def _chart(self, title: str, caption: str, traces: list[Json], **yaxis: object) -> Chart | None:
        return Chart(title, caption, traces, self.clock.layout(**yaxis)) if traces else None

    def _mean(self, field: str, name: str, colour: str, **style: object) -> list[Json]:
        return self._pooled(field, name, colour, "mean", **style)

    def _pooled(self, field: str, name: str, colour: str, pooling: str, **style: object) -> list[Json]:
        if not self._run.has(field):
            return []
        return [line(name, self._x, getattr(self._bins, pooling)(self._run.column(field)), colour, **style)]

    def _held_out(self) -> list[Json]:
        traces = []
        for name, partial, symbol in (("held out", False, "diamond"), ("held out, partial", True, "diamond-open")):
            scored = [
                each for each in self._run.evaluations if each.reward_mean is not None and each.partial == partial
            ]
            if shown := [scored[index] for index in spaced(len(scored), self._points)]:
                x = self.clock.x(each.time_s for each in shown)
                rewards = np.array([each.reward_mean for each in shown], dtype=float)
                trace = figures.dots(name, x, rewards, color=AMBER, size=8, symbol=symbol)
                trace |= figures.error_bars((each.reward_error for each in shown), AMBER)
                traces.append(trace | {"cliponaxis": False, "text": [label(coverage(each)) for each in shown]})
        return traces

    def _held_out_rise(self) -> list[Json]:
        run = self._run
        if run.has("held_out_reward") and not run.evaluations:  # a numpy learner is scored after every step
            rewards = run.column("held_out_reward")
            return [line("held out", self._x, self._bins.last(rewards - rewards[0]), AMBER, width=1.5)]
        whole = [each for each in comparable_evaluations(run) if each.reward_mean is not None and not each.partial]
        if not whole or whole[0].step != max(run.reward_changes, default=0):
            return []
        shown = [whole[index] for index in spaced(len(whole), self._points)]
        rewards = np.array([each.reward_mean for each in shown], dtype=float)
        x = self.clock.x(each.time_s for each in shown)
        return [figures.dots("held out", x, rewards - rewards[0], color=AMBER, size=8, symbol="diamond")]

    def _with_events(self, layout: Json) -> Json:
        """Marks the faults, the watchdog's findings, and the resumes that changed something."""
        run = self._run
        events = [(fault.time_s, f"Fault: {fault.what:.300}", RED) for fault in run.faults]
        for spell in run.steps.spells:
            time_s = float(run.time_of(spell.first_step))
            text = f"{spell.state:.40}: {spell.cause:.300}" if spell.cause else f"{spell.state:.40}"
            events.append((time_s, f"Watchdog: {text}", RED if spell.state == "collapse" else AMBER))
        for resume in run.resumes:
            if resume.changed and resume.step is not None:
                time_s = float(run.time_of(resume.step))
                events.append((time_s, f"Resumed with another {', '.join(resume.changed):.300}", GREY))
        shapes = []
        flags = []
        for time_s, text, colour in (events[index] for index in spaced(len(events), EVENTS_MARKED)):
            (x,) = self.clock.x([time_s])
            style = {"color": colour, "width": 1, "dash": "dot"}
            shapes.append({"type": "line", "yref": "paper", "x0": x, "x1": x, "y0": 0, "y1": 1, "line": style})
            flag = {"text": "▼", "yref": "paper", "x": x, "y": 1, "yshift": 5, "showarrow": False}
            flags.append(flag | {"font": {"color": colour}, "hovertext": label(text)})
        return layout | {"shapes": shapes, "annotations": flags}


def _from_zero(values: Array) -> Array:
    """Repeats the first value for time 0, since a step's value applies from the previous step's end."""
    return np.concatenate([values[:1], values])
