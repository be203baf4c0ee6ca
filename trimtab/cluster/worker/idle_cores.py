"""Lets a CPU slot compute on the cores that the run's other slots leave idle.

Without it, the trainer's core would idle while the first batch is sampled, and a sampler's whenever it is ahead.
"""

import contextlib
import os
import time
from collections.abc import Callable

import psutil
import torch
from torch import Tensor

INTERVAL_S = 0.3
IDLE = 0.65
"""A core counts as free if other processes leave this share of it."""


def fix_threads(threads: int) -> None:
    """Give the calling thread so many threads, and have them add up their parts in a fixed order."""
    torch.set_num_threads(threads)
    torch.use_deterministic_algorithms(True, warn_only=True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]


class IdleCores:
    def __init__(self, most_threads: int) -> None:
        self._most = most_threads
        self._cores = os.sched_getaffinity(0)
        self._read_at = time.monotonic()
        self._others_s = self._used_by_others_s()

    def adjust(self, reserved: int = 0) -> None:
        """Set the calling thread's threads to the cores that other processes have left free since the last reading.

        `reserved` cores are for this process's other threads.
        """
        seconds = time.monotonic() - self._read_at
        if self._most <= 1 or seconds <= INTERVAL_S:
            return
        before = self._others_s
        self._others_s = self._used_by_others_s()
        self._read_at = time.monotonic()
        busy = (self._others_s - before) / seconds
        free = int(len(self._cores) - busy + 1 - IDLE)
        threads = max(1, min(free - reserved, self._most))
        if threads != torch.get_num_threads():
            torch.set_num_threads(threads)

    def during_passes(self, reserved: Callable[[], int]) -> contextlib.AbstractContextManager[None]:
        """Keep adjusting all through the forward and the backward passes, which can take a minute."""

        def hook(saved: Tensor) -> Tensor:
            self.adjust(reserved())
            return saved.detach()

        return torch.autograd.graph.saved_tensors_hooks(hook, hook) if self._most > 1 else contextlib.nullcontext()

    def _used_by_others_s(self) -> float:
        cores = (each for core, each in enumerate(psutil.cpu_times(percpu=True)) if core in self._cores)
        return sum(each.user + each.nice + each.system for each in cores) - time.process_time()
