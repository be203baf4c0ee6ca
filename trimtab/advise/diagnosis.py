"""Builds the report on a run from its step timings."""

from trimtab.advise import gains
from trimtab.advise.advice import PHASES, Hints, Report
from trimtab.advise.remedies import advice_for
from trimtab.advise.timings import BALANCED_BELOW, Run, Step, typical

FEW_STEPS = 5
UNEXPLAINED_SHARE = 0.1
NAMES = {"sampling": "waiting for samples", "training": "training", "weight_sync": "weight sync"}


def diagnose(run: Run, hints: Hints) -> Report | None:
    steps = [step for step in run.steps if step.step_s > 0][-(hints.last_steps or 0) :]
    if not steps or not (step := typical(steps)).step_s:
        return None
    return Report(
        run.framework,
        findings=_findings(step) + _drift(steps, step),
        advice=advice_for(run, step),
        unknown=run.unknown + _unknown(run, step, len(steps)),
        steps=len(steps),
        bottleneck=step.bottleneck,
        seconds={phase: getattr(step, phase) for phase in PHASES},
        details={"mode": run.mode, "step_s": step.step_s, "staleness_mean": step.staleness},
    )


def _findings(step: Step) -> list[str]:
    if step.bottleneck == "balanced":
        return [f"The run is balanced: waiting and weight sync take under {BALANCED_BELOW:.0%} of a step."]
    share = getattr(step, step.bottleneck) / step.step_s
    findings = [f"The bottleneck is {NAMES[step.bottleneck]}, at {share:.0%} of a step."]
    if step.bottleneck == "weight_sync" and gains.is_starved(step):
        findings.append(
            f"The trainer also waits for {step.sampling / step.step_s:.0%} of a step, which looks like too little "
            "sampling capacity. But more samplers could not save as much as the sync costs."
        )
    return findings


def _drift(steps: list[Step], overall: Step) -> list[str]:
    count = len(steps) // 4
    if count < FEW_STEPS or (lately := typical(steps[-count:]).bottleneck) == overall.bottleneck:
        return []
    now = f"the bottleneck is {NAMES[lately]}" if lately in NAMES else "the run is balanced"
    return [f"In the last {count} steps {now}. For advice on those steps alone, pass --last {count}."]


def _unknown(run: Run, step: Step, count: int) -> list[str]:
    separate = run.mode == "asynchronous"
    gaps = {
        "How long a typical step takes: the log has very few steps, and early steps are often slow.": count < FEW_STEPS,
        "What weight sync costs: the log doesn't time it separately.": step.weight_sync is None,
        f"Where {step.other_s:.3g} s of a step go: no phase accounts for them.": (
            step.other_s > UNEXPLAINED_SHARE * step.step_s
        ),
        "How the GPUs are split. Pass --trainers and --samplers to get a better split and its gain.": (
            separate and not (run.trainers and run.samplers)
        ),
        "Whether the samplers have time to spare. They are assumed to be busy while the trainer waits.": (
            separate and step.sampler_idle_share is None and step.staleness != 0
        ),
        "What going asynchronous would gain on the same GPUs: the log has no response lengths.": (
            run.mode == "synchronous" and step.seat_share is None
        ),
        "How a change affects learning: every gain here is in samples trained a second.": True,
    }
    return [gap for gap, applies in gaps.items() if applies]
