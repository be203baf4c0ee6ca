"""Reads verl's console log, `step:N - key:value - ...`, and its file logger's `{"step": N, "data": {...}}`."""

import re
from itertools import pairwise
from typing import NamedTuple

from trimtab.advise.advice import Hints, Report
from trimtab.advise.diagnosis import diagnose
from trimtab.advise.fields import amounts, first, json_object, total
from trimtab.advise.timings import Mode, Run, Step

STEP = re.compile(r"(?<![\w/])step:\s?(\d{1,12})(?=\s+-\s)")
FIELD = re.compile(r"\s-\s+([^\s:]+):\s?(?:[\w.]+\()?([-+]?(?:\d+\.?\d*(?:[eE][-+]?\d+)?|nan|inf))")
TIMER = re.compile(r"^(?:timing(?:_s|\(s\))?/)+")  # the fully asynchronous trainer writes the prefix twice
OCCASIONAL = re.compile(r"val[-/]|/testing|/save_checkpoint")

WAITING = ("gen", "gen_max", "switch_wait", "wait_for_enough_samples")
TRAINING = ("reward", "old_log_prob", "ref", "RefPolicy", "values", "adv", "update_critic", "update_actor")
SAVING = ("save_checkpoint", "dump_rollout_generations")
SYNC = ("param_sync", "sync_rollout_weights", "update_weights")  # not summed: one timer may include the next
IDLE = ("fully_async/rollouter/idle_ratio", "rollouter/idle_ratio")
STALENESS = "training/off_policy/trajectory_staleness_worst/mean"
DROPPED = "training/off_policy/evicted_samples"
LENGTHS = ("response_length/mean", "response_length/max")
COUNTS = ("perf/total_num_tokens", "perf/time_per_step", "perf/throughput", "global_seqlen/mean")
KEPT = {*WAITING, *TRAINING, *SAVING, *SYNC, *IDLE, *LENGTHS, *COUNTS, STALENESS, DROPPED}
KEPT |= {"step", "testing", "generate_async"}

ROLLOUT = "actor_rollout_ref.rollout"
TRAINER_GPUS = "trainer.nnodes x trainer.n_gpus_per_node: {trainers}"
V1_SAMPLER_GPUS = f"{ROLLOUT}.nnodes x {ROLLOUT}.n_gpus_per_node: {{samplers}}"
BIGGER_BUCKETS = f"raise {ROLLOUT}.checkpoint_engine.update_weights_bucket_megabytes"
COLOCATED = {
    "faster_sync": (BIGGER_BUCKETS, "with LoRA, actor_rollout_ref.model.lora.merge=False, to send only the adapter"),
    "faster_sampling": (f"raise {ROLLOUT}.max_num_seqs", f"raise {ROLLOUT}.gpu_memory_utilization"),
    "faster_training": (
        "actor_rollout_ref.model.use_remove_padding=True",
        "actor_rollout_ref.actor.use_dynamic_bsz=True",
        "raise actor_rollout_ref.actor.ppo_max_token_len_per_gpu",
    ),
    "go_asynchronous": (
        "trainer.v1.trainer_mode=separate_async",
        "trainer.v1.separate_async.parameter_sync_step: data.train_batch_size / ppo_mini_batch_size",
        f"{ROLLOUT}.checkpoint_engine.backend=nccl",
        TRAINER_GPUS,
        V1_SAMPLER_GPUS,
    ),
}
ONE_STEP_OFF = COLOCATED | {
    "faster_sync": (f"compare {ROLLOUT}.checkpoint_engine.backend=nccl, nixl and mooncake", BIGGER_BUCKETS),
    "move_gpus": (TRAINER_GPUS, "rollout.nnodes x rollout.n_gpus_per_node: {samplers}"),
}
FULLY_ASYNC = ONE_STEP_OFF | {
    "sync_less_often": ("double async_training.trigger_parameter_sync_step",),
    "overlap": ("raise async_training.staleness_threshold", "async_training.partial_rollout=True"),
    "faster_sampling": ("raise async_training.concurrent_samples_per_replica", *COLOCATED["faster_sampling"]),
}
SEPARATE_ASYNC = ONE_STEP_OFF | {
    "sync_less_often": ("double trainer.v1.separate_async.parameter_sync_step", "double data.train_batch_size"),
    "overlap": (
        "trainer.v1.separate_async.num_warmup_batches: 1 or more",
        "trainer.v1.sampler.max_off_policy_threshold: 2 or more",
    ),
    "keep_samples": (
        "trainer.v1.sampler.max_off_policy_strategy=wait",
        "or raise trainer.v1.sampler.max_off_policy_threshold",
    ),
    "move_gpus": (TRAINER_GPUS, V1_SAMPLER_GPUS),
}

Values = dict[str, float]


class Line(NamedTuple):
    step: int
    values: Values
    keys: tuple[str, ...]
    """The line's keys in order, less those that only some steps log. They tell a cut line from a whole line."""


class Reader:
    formats = "verl's console log, or the JSON lines of its file logger"

    def __init__(self) -> None:
        self._lines: list[Line] = []
        self._extras: dict[int, Values] = {}
        self._shapes: dict[tuple[str, ...], tuple[tuple[str, ...], dict[str, str]]] = {}

    def feed(self, line: str) -> None:
        if "timing" not in line and "idle_ratio" not in line:
            return
        if '"data"' in line and isinstance(data := (row := json_object(line)).get("data"), dict):
            if isinstance(row.get("step"), int):
                self._add(row["step"], data, may_be_cut=False)
            return
        _, *parts = STEP.split(line)  # a restart may have written its first step straight after a cut one
        for step, text in zip(parts[::2], parts[1::2], strict=True):
            self._add(int(step), {key: float(value) for key, value in FIELD.findall(text)}, may_be_cut=True)

    def report(self, hints: Hints) -> Report | None:
        latest = {line.step: self._extras.get(line.step, {}) | line.values for line in _whole(self._lines)}
        rows = [row for _, row in sorted(latest.items()) if total(row, *TRAINING) is not None]
        return diagnose(_run(rows, hints), hints) if rows else None

    def _add(self, step: int, fields: dict[str, float], may_be_cut: bool) -> None:
        if (keys := tuple(fields)) not in self._shapes:
            names = {key: name for key in keys if (name := TIMER.sub("", key)) in KEPT}
            self._shapes[keys] = tuple(key for key in keys if not OCCASIONAL.search(key)), names
        regular, names = self._shapes[keys]
        values = amounts({name: fields[key] for key, name in names.items()})
        if "gen" in values:
            self._lines.append(Line(step, values, regular if may_be_cut else ()))
        else:  # the fully asynchronous trainer logs its sync time and its samplers' idle share on separate lines
            self._extras.setdefault(step, {}).update(values)


def _whole(lines: list[Line]) -> list[Line]:
    """Drops cut lines. A cut line has only the first keys of another line, and is never followed by a later step."""
    shapes = sorted({line.keys for line in lines})
    short = {keys for keys, longer in pairwise(shapes) if keys and longer[: len(keys)] == keys}
    cut = short - {line.keys for line, following in pairwise(lines) if following.step > line.step}
    return [line for line in lines if line.keys not in cut]


def _step(row: Values) -> Step:
    sampling, training, sync = total(row, *WAITING) or 0.0, total(row, *TRAINING, *SAVING) or 0.0, first(row, *SYNC)
    logged_s, testing_s = row.get("step"), row.get("testing", 0.0)
    if logged_s and logged_s - (sampling + training + (sync or 0.0)) > 0.9 * testing_s:
        logged_s -= testing_s  # some releases validate inside the step's timer
    mean, longest = (row.get(key) for key in LENGTHS)
    seat_share = min(1.0, mean / longest) if mean and longest else None
    idle = first(row, *IDLE)
    return Step(sampling, training, sync, logged_s, idle, row.get(STALENESS), row.get(DROPPED, 0.0), seat_share)


def _run(rows: list[Values], hints: Hints) -> Run:
    steps, keys = [_step(row) for row in rows], {key for row in rows for key in row}
    if keys & {"param_sync", *IDLE}:
        return Run("verl", steps, "asynchronous", FULLY_ASYNC, hints.trainers, hints.samplers)
    if keys & {"generate_async", "sync_rollout_weights"}:
        return Run("verl", steps, "asynchronous", ONE_STEP_OFF, hints.trainers, hints.samplers)
    gpus, ranks = _gpus_and_ranks(rows[-1])
    mode = _mode(steps, keys, hints, all_gpus_train=gpus is not None and gpus == ranks)
    trainers = hints.trainers or (max(0, gpus - (hints.samplers or 0)) if gpus else None)
    samplers = hints.samplers or (max(0, gpus - trainers) if gpus and trainers else None)
    if mode in ("synchronous", "colocated"):
        return Run("verl", steps, mode, COLOCATED, trainers, samplers)
    unknown = [] if mode else ["Whether the samplers have GPUs of their own. Say so with --samplers N, or 0 for none."]
    return Run("verl", steps, mode, SEPARATE_ASYNC, trainers, samplers, unknown)


def _mode(steps: list[Step], keys: set[str], hints: Hints, all_gpus_train: bool) -> Mode | None:
    if "switch_wait" in keys or (hints.samplers and "update_weights" in keys):
        return "asynchronous"
    stale = any(step.staleness for step in steps)
    if STALENESS not in keys or hints.samplers == 0 or all_gpus_train:
        return "colocated" if stale else "synchronous"
    return "asynchronous" if stale else None  # all three modes of the V1 trainer log the same keys


def _gpus_and_ranks(row: Values) -> tuple[int | None, int | None]:
    """Infers the number of GPUs of both roles, and the number of data-parallel trainer ranks.

    `perf/throughput` is logged for one GPU, and `global_seqlen/mean` for one rank.
    """
    tokens, seconds, per_gpu, per_rank = (row.get(key, 0.0) for key in COUNTS)

    def whole(share: float) -> int | None:
        count = tokens / share if share else 0.0
        return round(count) if 0.5 < count < 1e6 and abs(count - round(count)) < 0.05 else None

    return whole(seconds * per_gpu), whole(per_rank)
