"""Reads the metrics of TRL's `GRPOTrainer`. Its timers for the phases of a step reach only its experiment tracker."""

import re
from collections import Counter
from statistics import fmean

from trimtab.advise.advice import Hints, Report
from trimtab.advise.diagnosis import diagnose
from trimtab.advise.fields import Values, total
from trimtab.advise.timings import Run, Step
from trimtab.advise.trl_history import TrlImporter
from trimtab.monitoring.formatting import counted

STEP = "step_time"
LENGTH = "completions/mean_length"
OLD_LENGTH = "completion_length"
PROFILE = re.compile(r"profiling/Time taken: \w+\.(.+)")
GENERATING = ("vLLM.generate", "transformers.generate", "transformers.generate_batch")
SYNC = "sync_weights"
REWARD = "_calculate_rewards"
PREPARE = "_prepare_inputs"
TIMERS = (*GENERATING, SYNC, REWARD, PREPARE)
WHAT_TO_LOG = (
    'Train with report_to="wandb", and export the run\'s whole history as CSV: train/global_step, train/step_time and '
    'the "profiling/Time taken" columns, which time generation, rewards and weight sync.'
)

SETTINGS = {
    "faster_sync": ('vllm_mode="colocate", which copies the weights within each GPU',),
    "go_asynchronous": ("AsyncGRPOTrainer, training on {trainers}, with a vLLM server on {samplers}",),
    "faster_sampling": ("use_vllm=True", "raise vllm_gpu_memory_utilization", "raise steps_per_generation"),
    "faster_training": (
        "raise per_device_train_batch_size, and lower gradient_accumulation_steps to match",
        "where memory allows, gradient_checkpointing=False",
    ),
    "faster_reward": ("make the reward_funcs that wait on a service async functions, which run concurrently",),
}


class Reader(TrlImporter):
    formats = "the console log or trainer_state.json of TRL's GRPOTrainer"
    markers = (STEP, LENGTH, OLD_LENGTH)

    def __init__(self) -> None:
        super().__init__()
        self._calls: Counter[str] = Counter()
        """The seconds in each timer since the last row of metrics. Every timed call has a row of its own."""
        self._profiled = False
        self._merged = False
        """Whether a chart has averaged the calls into each step's own row."""

    def add_row(self, number: int, row: Values) -> None:
        timers = _timers(row)
        self._calls.update(timers)
        self._profiled = self._profiled or bool(timers)
        metrics = {key.removeprefix("train/"): value for key, value in row.items()}
        if not metrics.keys().isdisjoint(self.markers):
            self._merged = self._merged or bool(timers)
            self.keep(metrics, dict(self._calls))
            self._calls.clear()
        elif any(key.startswith("eval/") for key in row):
            self._calls.clear()  # those calls were the evaluation's

    def report(self, hints: Hints) -> Report | None:
        whole = {number: row for number, row in sorted(self.rows.items()) if row.get(STEP)}
        if not whole:
            return None
        warnings = self.warnings(whole)
        steps = self._steps(whole)
        if not steps:
            return _without_phases(hints.latest([row[STEP] for row in whole.values()]), warnings)
        unknown = ["What the optimizer and checkpoints cost: step_time leaves them out."]
        if self._merged:
            unknown.append("How often each timer ran, as the export averages its calls. Once a step is assumed.")
        run = Run("trl", steps, "synchronous", SETTINGS, hints.trainers, hints.samplers, unknown, warnings)
        return diagnose(run, hints)

    def shortfall(self) -> str | None:
        if any(OLD_LENGTH in row for row in self.rows.values()):
            return f"It has the metrics of an older TRL's GRPOTrainer, which logs no times. Upgrade TRL. {WHAT_TO_LOG}"
        found = self.rows or self._profiled
        return f"It has the metrics of TRL's GRPOTrainer, but no step_time. {WHAT_TO_LOG}" if found else None

    def _steps(self, rows: dict[int, Values]) -> list[Step]:
        """The steps' phases, or nothing if the timers are absent or can't be matched to the steps."""
        if not (self.numbered or self._merged) or all(row.keys().isdisjoint(GENERATING) for row in rows.values()):
            return []
        numbers = list(rows)
        starts = [max(0, numbers[0] - self.stride()), *numbers[:-1]]
        spans = [1 if self._merged else max(1, end - start) for start, end in zip(starts, numbers, strict=True)]
        steps = [_step(row, span) for row, span in zip(rows.values(), spans, strict=True)]
        return steps if any(step.training for step in steps) else []


def _timers(row: Values) -> Values:
    """The profiled calls in a row that divide a step into phases, by their short names."""
    calls = {}
    for key, seconds in row.items():
        match = PROFILE.match(key)
        if match and match[1] in TIMERS:
            calls[match[1]] = seconds
    return calls


def _step(row: Values, span: int) -> Step:
    """`step_time` includes `_prepare_inputs`, which includes generation, rewards, weight sync and tool calls."""
    timers = {key: row[key] / span for key in TIMERS if key in row}
    before_s = max(timers.get(PREPARE, 0.0), total(timers, *GENERATING, SYNC, REWARD) or 0.0)
    return Step(
        sampling=total(timers, *GENERATING) or 0.0,
        training=max(0.0, row[STEP] - before_s),
        weight_sync=timers.get(SYNC),
        logged_s=row[STEP],
        reward=timers.get(REWARD),
    )


def _without_phases(times_s: list[float], warnings: list[str]) -> Report:
    step_s = fmean(times_s)
    steps = counted(len(times_s), "logged step")
    return Report(
        "trl",
        findings=[f"This is a run of TRL's GRPOTrainer. Over {steps}, a step takes {step_s:.3g} s on average."],
        advice=[],
        unknown=[f"The bottleneck: step_time covers generation, rewards and training together. {WHAT_TO_LOG}"],
        steps=len(times_s),
        details={"mode": "synchronous", "step_s": step_s, "staleness_mean": None},
        warnings=warnings,
    )
