"""Gathers everything that the page shows about one run."""

from collections import Counter
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import numpy as np

from trimtab.monitoring.formatting import duration
from trimtab.records.decision_record import DecisionRecord
from trimtab.report.curve_charts import lag_charts, latency_chart
from trimtab.report.effects import Effect, effects_of
from trimtab.report.figures import Chart, Json
from trimtab.report.findings import Finding, findings_of, recent_bottleneck
from trimtab.report.knob_chart import Explained, knob_chart
from trimtab.report.overall import Overall, overall_of
from trimtab.report.responses import Responses, responses_of
from trimtab.report.rollouts import Rollout, chosen_rollouts
from trimtab.report.run import MOST_SAMPLE_STEPS, Run
from trimtab.report.scores import last_reward
from trimtab.report.series import Bins, ends
from trimtab.report.time_charts import TimeCharts
from trimtab.report.words import figure


class Budget(NamedTuple):
    """The most that one run may put on a page, so that the page's size doesn't grow with the length of its runs."""

    points: int
    changes: int
    sample_steps: int
    responses: int

    @classmethod
    def among(cls, runs: int) -> "Budget":
        sample_steps = max(1, min(MOST_SAMPLE_STEPS, 16 // runs))
        return cls(max(50, min(600, 3000 // runs)), max(10, 1000 // runs), sample_steps, max(40, 4000 // runs))


@dataclass(frozen=True)
class Panel:
    run: Run
    findings: list[Finding]
    figures: dict[str, str]
    overall: Overall
    effects: list[Effect]
    rows: list[tuple[Effect, list[DecisionRecord]]]
    """The changes to list, grouped under the effect that they share."""
    holds: list[tuple[str, int]]
    charts: dict[str, list[Chart]]
    step_axis: Json
    steps_a_point: int
    rollouts: dict[int, list[Rollout]]
    responses: Responses | None


def panel_of(run: Run, budget: Budget) -> Panel:
    responses = responses_of(run, budget.responses) if run.steps else None
    effects = effects_of(run)
    overall = overall_of(run, effects)
    shown = _most_telling(effects, budget.changes)
    bursts = (list(burst) for _, burst in groupby(shown, key=lambda pair: id(pair[1])))
    return Panel(
        run=run,
        findings=findings_of(run, overall, effects),
        figures=_figures(run) if run.steps else {},
        overall=overall,
        effects=effects,
        rows=[(burst[0][1], [change for change, _ in burst]) for burst in bursts],
        holds=Counter(each.guard or each.reason for each in run.holds).most_common(20),
        charts=_charts(run, shown, budget.points) if run.steps else {},
        step_axis=TimeCharts(run, budget.points).step_axis(each.step for each, _ in shown) if run.steps else {},
        steps_a_point=Bins(len(run.steps), budget.points).width,
        rollouts=chosen_rollouts(run.samples, budget.sample_steps),
        responses=responses,
    )


def _most_telling(effects: list[Effect], most: int) -> list[Explained]:
    """Picks `most` changes: first role moves, undos and ESS collapses, then clear effects, then the latest."""

    def rank(pair: Explained) -> tuple[bool, bool, int]:
        change, effect = pair
        rare = "trainers" in change.changes or change.reason in ("undo", "ess_collapse")
        return rare, effect.verdict in ("helped", "hurt"), change.step

    changes = [(change, effect) for effect in effects for change in effect.changes]
    return sorted(sorted(changes, key=rank)[-most:], key=lambda pair: pair[0].step)


def _figures(run: Run) -> dict[str, str]:
    figures = {"Steps": f"{run.last_step:,}", "Time": duration(run.elapsed_s)}
    reward = last_reward(run)
    if reward is not None:
        figures["Reward"] = f"{reward:.3f}"
    if progress := ends(run.column("progress")):
        figures["Progress"] = figure(progress[1])
    if groups := np.nansum(run.groups):
        figures["Groups trained"] = f"{groups:,.0f}"
    if run.has("staleness_mean"):
        figures["Mean staleness"] = f"{np.nanmean(run.column('staleness_mean')):.1f}"
    figures |= {"Changes": f"{len(run.changes):,}", "Role moves": f"{run.role_moves:,}"}
    if (code := recent_bottleneck(run)[0]) != "unknown":
        figures["Bottleneck"] = "none" if code == "balanced" else code.replace("_", " ")
    return figures


def _charts(run: Run, changes: list[Explained], points: int) -> dict[str, list[Chart]]:
    over_time = TimeCharts(run, points)
    sections = {
        "overview": [
            over_time.learning(),
            over_time.gain(),
            over_time.lengths(),
            over_time.distance(),
            over_time.turns(),
            over_time.waits(),
            over_time.slots(),
        ],
        "controller": [knob_chart(run, over_time.clock, changes, points)],
        "speed": [over_time.throughput(), over_time.goodput(), latency_chart(run, points), over_time.noise()],
        "staleness": [over_time.staleness(), over_time.ess(), over_time.drift(), over_time.entropy(), *lag_charts(run)],
    }
    return {name: [chart for chart in charts if chart] for name, charts in sections.items()}
