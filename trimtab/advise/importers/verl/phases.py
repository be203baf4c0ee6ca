"""Divides one of verl's steps into phases. Timers are named here without their `timing_s/` prefix."""

from trimtab.advise.fields import Values, first, seat_share, total
from trimtab.advise.timings import Step

WAITING = ("gen", "gen_max", "switch_wait", "wait_for_enough_samples")
UPDATES = ("update_critic", "update_actor")
TRAINING = ("old_log_prob", "ref", "RefPolicy", "values", "adv", *UPDATES, "dump_rollout_generations")
SYNC = ("param_sync", "sync_rollout_weights", "update_weights")  # not summed: one timer may include the next
EPISODE = ("generate_sequences", "compute_score", "tool_calls")
SLOWEST = tuple(f"agent_loop/slowest/{part}" for part in EPISODE)
MEANS = tuple(f"agent_loop/{part}/mean" for part in EPISODE)
FULLY_ASYNC_GENERATION = "fully_async/processing_time/avg"
IDLE = ("fully_async/rollouter/idle_ratio", "rollouter/idle_ratio")
STALENESS = "training/off_policy/trajectory_staleness_worst/mean"
DROPPED = "training/off_policy/evicted_samples"
LENGTHS = ("response_length/mean", "response_length/max")
LATER_TIMERS = ("reward", *SYNC, *SLOWEST, *MEANS, STALENESS)
"""A release that logs none of these scores its responses inside `adv`, where the advantages take next to no time."""
KEYS = {*WAITING, *TRAINING, *SYNC, *SLOWEST, *MEANS, *IDLE, *LENGTHS, FULLY_ASYNC_GENERATION, STALENESS, DROPPED}
KEYS |= {"step", "testing", "generate_async", "reward", "save_checkpoint"}


def step_of(row: Values) -> Step:
    waiting_s = total(row, *WAITING) or 0.0
    if row.keys().isdisjoint(LATER_TIMERS) and "adv" in row:
        row = row | {"reward": row["adv"], "adv": 0.0}
    training_s = total(row, *TRAINING) or 0.0
    sync_s = first(row, *SYNC)
    scoring_s, tools_s = _off_gpu(row, waiting_s)
    logged_s = row.get("step")
    testing_s = row.get("testing", 0.0)
    timed_s = waiting_s + training_s + (sync_s or 0.0) + (total(row, "reward", "save_checkpoint") or 0.0)
    if logged_s and logged_s - timed_s > 0.9 * testing_s:
        logged_s -= testing_s  # some releases validate inside the step's timer
    batch_s = row.get("generate_async")
    return Step(
        sampling=max(0.0, waiting_s - (scoring_s or 0.0) - (tools_s or 0.0)),
        training=training_s,
        weight_sync=sync_s,
        logged_s=logged_s,
        sampler_idle_share=first(row, *IDLE),
        staleness=row.get(STALENESS),
        dropped=row.get(DROPPED, 0.0),
        seat_share=seat_share(row, *LENGTHS),
        reward=row.get("reward") if scoring_s is None else scoring_s + row.get("reward", 0.0),
        environment=tools_s,
        checkpoint=row.get("save_checkpoint"),
        reward_in_wait=scoring_s,
        batch_s=batch_s,
        batch_off_gpu_s=sum(filter(None, _off_gpu(row, batch_s))) if batch_s else None,
        validation_s=testing_s,
        longest_tokens=row.get(LENGTHS[1]),
    )


def _off_gpu(row: Values, span_s: float) -> tuple[float | None, float | None]:
    """The parts of a wait for episodes that went to their rewards and to their tool calls.

    A batch ends with its slowest episode, so that episode's times count, scaled down if the wait was shorter. Without
    them, the wait is divided as the mean episode's time is.
    """
    slowest = not row.keys().isdisjoint(SLOWEST)
    generating_s, scoring_s, tools_s = map(row.get, SLOWEST if slowest else MEANS)
    if not slowest:
        generating_s = first(row, MEANS[0], FULLY_ASYNC_GENERATION)
    episode_s = sum(filter(None, (generating_s, scoring_s, tools_s)))
    scale = span_s / episode_s if episode_s else 0.0
    if slowest or generating_s is None:
        scale = min(1.0, scale)
    return scoring_s and scoring_s * scale, tools_s and tools_s * scale
