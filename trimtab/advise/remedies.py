"""The rules that suggest changes to a run. Each rule returns its advice, or None if it doesn't apply."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from trimtab.advise.advice import Advice
from trimtab.advise.splits import work_when_separate, work_when_shared
from trimtab.advise.timings import NOTICEABLE_SHARE, Run, Step

WORTH_A_CHANGE = 1.03
MOST_GPUS_TRIED = 128
OFF_GPU = ("reward", "environment")
"""The bottlenecks that no split of the GPUs relieves."""
FASTER = {
    "reward": ("Make the reward faster, or score more responses at once.", "The reward holds up a step for"),
    "environment": ("Make the tools or the environment faster.", "The environment holds up a step for"),
    "checkpoint": ("Save checkpoints less often, or in the background.", "Checkpoints hold up a step for"),
}


class Split(NamedTuple):
    """The GPUs of each role, as numbers or in words. They fill `{trainers}` and `{samplers}` in a setting."""

    trainers: int | str
    samplers: int | str


def advice_for(run: Run, step: Step) -> list[Advice]:
    """All the advice that applies to a run, with advice on the bottleneck first."""
    rules: dict[str, list[Callable[[Run, Step], Advice | None]]] = {
        "sampling": [_overlap, _keep_samples, _go_asynchronous, _move_gpus, _faster_sampling],
        "weight_sync": [_faster_sync, _sync_less_often],
        **{phase: [partial(_faster, phase)] for phase in FASTER},
        "training": [_faster_training],
    }
    phases = sorted(rules, key=lambda phase: phase != step.bottleneck)
    found = (rule(run, step) for phase in phases for rule in rules[phase])
    return [advice for advice in found if advice and advice.settings]


def _advice(
    run: Run,
    code: str,
    change: str,
    why: str,
    split: Split | None = None,
    speedup: float | None = None,
    speedup_limit: float | None = None,
) -> Advice:
    settings = run.settings.get(code, ())
    if split:
        settings = tuple(setting.format_map(split._asdict()) for setting in settings)
    settings = tuple(filter(None, (_for_this_job(setting, run.in_use) for setting in settings)))
    return Advice(code, change, settings, why, speedup, speedup_limit)


def _for_this_job(setting: str, in_use: Mapping[str, str]) -> str | None:
    """Leave out a setting that the job has already, and give the present value of one to raise."""
    key, _, value = setting.partition("=")
    if in_use.get(key, "").lower() == (value or "true").lower():
        return None
    now = in_use.get(setting.rpartition(" ")[2]) if " " in setting else None
    return f"{setting} (now {now})" if now else setting


def _is_worth_shortening(step: Step, phase: str) -> bool:
    return step.bottleneck != "balanced" and step.seconds(phase) >= NOTICEABLE_SHARE * step.step_s


def _faster(phase: str, run: Run, step: Step) -> Advice | None:
    if not _is_worth_shortening(step, phase):
        return None
    change, evidence = FASTER[phase]
    seconds = step.seconds(phase)
    why = f"{evidence} {seconds:.3g} s on average, and no split of the GPUs shortens that."
    return _advice(run, f"faster_{phase}", change, why, speedup_limit=step.speedup_without(seconds))


def _faster_sync(run: Run, step: Step) -> Advice | None:
    if not _is_worth_shortening(step, "weight_sync"):
        return None
    why = f"Weight sync takes {step.sync_s:.3g} s a step on average, and no split of the GPUs shortens it."
    limit = step.speedup_without(step.sync_s)
    return _advice(run, "faster_sync", "Make the weight sync faster.", why, speedup_limit=limit)


def _sync_less_often(run: Run, step: Step) -> Advice | None:
    if not _is_worth_shortening(step, "weight_sync") or run.shares_gpus:
        return None
    why = "Twice as many updates then share one sync. They train on older samples, at a cost that timings don't show."
    speedup = step.speedup_without(step.sync_s / 2)
    return _advice(run, "sync_less_often", "Sync the weights half as often.", why, speedup=speedup)


def _overlap(run: Run, step: Step) -> Advice | None:
    work_s = step.sampler_work_s
    if run.shares_gpus or work_s is None or not step.is_starved:
        return None
    speedup = step.speedup_without(min(step.waiting_s, step.step_s - step.paused_s - work_s))
    if speedup is None or speedup < WORTH_A_CHANGE:
        return None
    evidence = "No sample is stale, so the two roles take turns" if step.takes_turns else "Both roles stand idle"
    why = f"{evidence}. If the roles overlap, a step takes only as long as the slower role, plus the sync."
    if run.mode is None:
        why += " The figure assumes that the samplers have GPUs of their own."
    return _advice(run, "overlap", "Let the samplers run ahead of the trainer.", why, speedup=speedup)


def _keep_samples(run: Run, step: Step) -> Advice | None:
    if not step.dropped or not step.is_starved:
        return None
    why = f"The trainer waits, yet {step.dropped:.3g} samples a step are dropped as too stale, long ones first."
    limit = step.speedup_without(step.waiting_s)
    return _advice(run, "keep_samples", "Stop dropping stale samples.", why, speedup_limit=limit)


def _go_asynchronous(run: Run, step: Step) -> Advice | None:
    if run.mode != "synchronous" or step.bottleneck in ("balanced", *OFF_GPU) or not step.training:
        return None
    gpus = (run.trainers or 0) + (run.samplers or 0)
    limit = step.speedup_without(step.waiting_s)
    why = "The upper limit assumes a trainer that never waits and is no slower than now, which may take more GPUs."
    if step.seat_share is None or gpus < 2:
        change = "Go asynchronous, with the samplers on GPUs of their own."
        if gpus == 1:
            change = "Go asynchronous only with more GPUs: the job has one."
        elif step.seat_share is not None:
            why = f"{_size_that_gains(step)} {why}"
        return _advice(run, "go_asynchronous", change, why, Split("some GPUs", "the others"), speedup_limit=limit)
    trainers, speedup = _asynchronous_split(step, gpus)
    samplers = gpus - trainers
    change = f"Go asynchronous: train on {trainers} of the {gpus} GPUs and sample on {samplers}."
    if speedup < WORTH_A_CHANGE:
        outcome = "is slower" if speedup < 1 else "gains nothing"
        best = f"the best split of these {gpus}, {trainers}:{samplers}"
        change = f"Go asynchronous only with more GPUs: {best}, {outcome}."
    why = (
        f"The engines are {step.seat_share:.0%} full on average while they wait for the longest response. "
        f"The prediction assumes that they stay full, with the same sync time and no offloading. {why}"
    )
    return _advice(run, "go_asynchronous", change, why, Split(trainers, samplers), speedup, limit)


def _asynchronous_split(step: Step, gpus: int) -> tuple[int, float]:
    work = work_when_shared(step, gpus)
    trainers = work.best_trainers(gpus)
    return trainers, step.step_s / work.step_s(trainers, gpus - trainers)


def _size_that_gains(step: Step) -> str:
    """GPUs are split whole, so a small job may lose where a large one gains."""
    for gpus in range(2, MOST_GPUS_TRIED + 1):
        _, speedup = _asynchronous_split(step, gpus)
        if speedup >= WORTH_A_CHANGE:
            return f"Without more GPUs, this can gain only if the job already has at least {gpus}."
    return "Without more GPUs, this gains nothing."


def _move_gpus(run: Run, step: Step) -> Advice | None:
    work_s = step.sampler_work_s
    if run.mode != "asynchronous" or not work_s or step.takes_turns or step.bottleneck in OFF_GPU:
        return None
    if not (run.trainers and run.samplers):
        return _move_uncounted_gpus(run, step, work_s)
    gpus = run.trainers + run.samplers
    work = work_when_separate(step, run.trainers, run.samplers)
    assert work
    work = replace(work, cautious_below=run.samplers)
    trainers = work.best_trainers(gpus)
    speedup = step.step_s / work.step_s(trainers, gpus - trainers)
    if trainers == run.trainers or speedup < WORTH_A_CHANGE:
        return None
    samplers = gpus - trainers
    change = f"Train on {trainers} of the GPUs and sample on {samplers}, not {run.trainers} and {run.samplers}."
    why = (
        f"A batch takes {work_s:.3g} s to sample and {step.training:.3g} s to train. The prediction assumes that "
        "the two overlap, and that fewer samplers are slower in proportion, which is the worst case. Round the split "
        "to what memory and parallelism allow."
    )
    return _advice(run, "move_gpus", change, why, Split(trainers, samplers), speedup=speedup)


def _move_uncounted_gpus(run: Run, step: Step, work_s: float) -> Advice | None:
    """Advises only a direction, as the split is unknown. No split makes a step shorter than the faster role's time."""
    spare_s = step.trainer_work_s - work_s
    limit = step.speedup_without(step.waiting_s + max(0.0, spare_s))
    if limit is None or abs(spare_s) < NOTICEABLE_SHARE * step.step_s:
        return None
    if spare_s > 0:
        change = "Move GPUs from sampling to training."
        split = Split(trainers="more", samplers="fewer")
    else:
        change = "Move GPUs from training to sampling."
        split = Split(trainers="fewer", samplers="more")
    why = f"A batch takes {work_s:.3g} s to sample and {step.training:.3g} s to train."
    return _advice(run, "move_gpus", change, why, split, speedup_limit=limit)


def _faster_sampling(run: Run, step: Step) -> Advice | None:
    if step.bottleneck != "sampling":
        return None
    why = "This helps if requests queue in the engines, which `trimtab advise` on their /metrics URLs will show."
    limit = step.speedup_without(step.sampling)
    return _advice(run, "faster_sampling", "Let each engine run more rollouts at once.", why, speedup_limit=limit)


def _faster_training(run: Run, step: Step) -> Advice | None:
    if step.bottleneck not in ("training", "balanced") or not step.training:
        return None
    why = f"Training takes {step.training / step.step_s:.0%} of a step. The log doesn't show what a setting would save."
    limit = step.speedup_without(step.saved_s("training")) if step.overlaps else None
    change = "Make training faster with any of these settings not yet in use."
    return _advice(run, "faster_training", change, why, speedup_limit=limit)
