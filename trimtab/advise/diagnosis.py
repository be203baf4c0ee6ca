"""Builds the report on a run from its step timings."""

from dataclasses import replace
from statistics import median

from trimtab.advise.advice import PHASES, Hints, Report
from trimtab.advise.remedies import advice_for
from trimtab.advise.splits import predicted_splits
from trimtab.advise.timings import NOTICEABLE_SHARE, Run, Step, mean_step
from trimtab.records.bottleneck import NOTABLE_IDLE, NOTABLE_WAIT

FEW_STEPS = 5
UNEXPLAINED_SHARE = 0.1
STALL_FACTOR = 3
"""A phase has stalled when it takes more than this many times its median."""
START_UP_FACTOR = 1.2
"""A first step that takes this many times the others' median includes the job's start-up."""
NAMES = {
    "sampling": "waiting for samples",
    "training": "training",
    "weight_sync": "weight sync",
    "reward": "the reward",
    "environment": "the environment",
    "checkpoint": "saving checkpoints",
}


def diagnose(run: Run, hints: Hints) -> Report | None:
    timed = [replace(step, own_samplers=run.mode == "asynchronous") for step in run.steps if step.step_s > 0]
    steps = hints.latest(timed)
    start_up = _start_up(timed) if len(steps) == len(timed) else []
    steps = steps[len(start_up) :]
    if not steps:
        return None
    step = mean_step(steps)
    return Report(
        run.framework,
        findings=_verdict(step) + _stalls(steps, step) + _drift(steps, step) + _asides(run, step) + start_up,
        advice=advice_for(run, step),
        unknown=run.unknown + _unknown(run, step, len(steps)),
        steps=len(steps),
        bottleneck=step.bottleneck,
        seconds={phase: getattr(step, phase) for phase in PHASES},
        details={
            "mode": run.mode,
            "step_s": step.step_s,
            "staleness_mean": step.staleness,
            "trainers": run.trainers,
            "samplers": run.samplers,
            "splits": predicted_splits(run, step),
        },
        warnings=run.warnings + _untimed(step),
    )


def _start_up(steps: list[Step]) -> list[str]:
    """Says that the first step is left out, if it is."""
    if len(steps) < 2:
        return []
    first_s, *later_s = (step.step_s - step.seconds("checkpoint") for step in steps)
    if first_s <= START_UP_FACTOR * median(later_s):
        return []
    return [f"The first step took {first_s:.3g} s, which includes start-up, so these figures leave it out."]


def _verdict(step: Step) -> list[str]:
    if step.bottleneck == "balanced" and step.overlaps:
        return [f"The run is balanced: no role or phase alone could shorten a step by {NOTICEABLE_SHARE:.0%}."]
    if step.bottleneck == "balanced":
        return [f"The run is balanced: waiting, weight sync and the like take under {NOTABLE_WAIT:.0%} of a step."]
    share = step.seconds(step.bottleneck) / step.step_s
    findings = [f"The bottleneck is {NAMES[step.bottleneck]}, at {share:.0%} of a step."]
    if step.bottleneck != "training" and step.training > step.seconds(step.bottleneck):
        findings.append(
            f"Training takes longer, but the samplers work for {step.sampler_work_s:.3g} s of a step's "
            f"{step.step_s:.3g} s, so faster training would save at most {step.saved_s('training'):.2g} s."
        )
    if step.bottleneck == "weight_sync" and step.sampling >= NOTICEABLE_SHARE * step.step_s:
        findings.append(
            f"The trainer also waits for {step.waiting_s / step.step_s:.0%} of a step, which looks like too little "
            "sampling capacity. But more samplers could not save as much as the sync costs."
        )
    if step.bottleneck == "reward" and step.reward_in_wait:
        findings.append(
            f"The reward is {step.reward_in_wait:.3g} s of the {step.waiting_s:.3g} s in which the trainer waits for "
            "samples, so more samplers would not help."
        )
    return findings


def _stalls(steps: list[Step], overall: Step) -> list[str]:
    """Points out a bottleneck that comes mostly from a few slow steps."""
    phase = overall.bottleneck
    if phase == "balanced":
        return []
    times = [step.seconds(phase) for step in steps]
    usual_s = median(times)
    slow = [seconds for seconds in times if seconds > STALL_FACTOR * usual_s]
    if sum(slow) <= sum(times) / 2:
        return []
    return [
        f"Most of that time is in {len(slow)} of the {len(steps)} steps, where {NAMES[phase]} takes "
        f"{sum(slow) / len(slow):,.1f} s on average. In the median step it takes {usual_s:,.1f} s."
    ]


def _asides(run: Run, step: Step) -> list[str]:
    findings = []
    work_s = step.sampler_work_s if run.mode == "asynchronous" else None
    if work_s is not None and work_s <= (1 - NOTABLE_IDLE) * step.step_s:
        findings.append(f"The samplers work for {work_s:.3g} s of a step's {step.step_s:.3g} s.")
    if step.validation_s and step.validation_s > UNEXPLAINED_SHARE * step.step_s:
        findings.append(f"Validation adds {step.validation_s:.3g} s a step on average, which these figures leave out.")
    return findings


def _untimed(step: Step) -> list[str]:
    if step.other_s <= max(map(step.seconds, PHASES)):
        return []
    share = step.other_s / step.step_s
    return [f"No timer that was read covers {share:.0%} of the time, so the real bottleneck may lie there."]


def _drift(steps: list[Step], overall: Step) -> list[str]:
    """Points out that the last quarter of the run has another bottleneck."""
    count = len(steps) // 4
    if count < FEW_STEPS:
        return []
    lately = mean_step(steps[-count:]).bottleneck
    if lately == overall.bottleneck:
        return []
    now = "the run is balanced" if lately == "balanced" else f"the bottleneck is {NAMES[lately]}"
    return [f"In the last {count} steps {now}. For advice on those steps alone, pass --last {count}."]


def _unknown(run: Run, step: Step, count: int) -> list[str]:
    gaps = []
    if count < FEW_STEPS:
        gaps.append("How long a typical step takes: the log has very few steps, and early steps are often slow.")
    if step.weight_sync is None:
        gaps.append("What weight sync costs: the log doesn't time it separately.")
    if step.other_s > UNEXPLAINED_SHARE * step.step_s:
        gaps.append(f"Where {step.other_s:.3g} s of a step go: no phase accounts for them.")
    if run.mode == "asynchronous":
        if not (run.trainers and run.samplers):
            gaps.append("How the GPUs are split. Pass --trainers and --samplers to get a better split and its gain.")
        if step.sampler_idle_share is None and step.batch_s is None and not step.takes_turns:
            gaps.append("Whether the samplers have time to spare. They are assumed to be busy while the trainer waits.")
    if run.mode == "synchronous":
        if step.seat_share is None:
            gaps.append("What going asynchronous would gain on the same GPUs: the log has no response lengths.")
        if not run.trainers:
            gaps.append("How many GPUs the job has. Pass --trainers to see whether going asynchronous gains on them.")
    gaps.append("How a change affects learning: every gain here is in samples trained a second.")
    return gaps
