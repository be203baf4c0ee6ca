"""Warns when a step is slow, and gives the attempt up when a step outlasts `cluster.timeout_s`."""

import asyncio
import time
from collections.abc import Callable

from trimtab.cluster.faults import TrainerLost
from trimtab.scheduling.coordinator import Coordinator

CHECK_INTERVAL_S = 0.05
SLOW_STEP_S = 120.0
SLOW_STEP_FACTOR = 10.0
"""A step is slow when it has taken this many seconds, and also this many times as long as the step before."""


async def watch_steps(coordinator: Coordinator, timeout_s: float, say: Callable[[str], None]) -> None:
    version = coordinator.scheduler.version
    since = time.monotonic()
    patience_s = SLOW_STEP_S
    while not coordinator.finished:
        waited_s = time.monotonic() - since
        if coordinator.scheduler.version != version:
            version = coordinator.scheduler.version
            since = time.monotonic()
            patience_s = max(SLOW_STEP_S, SLOW_STEP_FACTOR * waited_s)
        elif coordinator.weights_held:  # an evaluation may be long, and its workers have time-outs of their own
            since = time.monotonic()
        elif waited_s > timeout_s:
            raise TrainerLost.timed_out(f"step {version + 1}, waiting for {coordinator.waiting_for()},", timeout_s)
        elif waited_s > patience_s:
            say(f"Step {version + 1} has waited {waited_s:.0f} s, for {coordinator.waiting_for()}.")
            patience_s *= 2
        await asyncio.sleep(CHECK_INTERVAL_S)
