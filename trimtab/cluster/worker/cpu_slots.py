"""Makes a CPU slot behave more like a GPU, in how it shares compute and in how it keeps memory.

Each slot is capped at its share of a core. Otherwise the OS gives an idle slot's time to a busy one, and the split
between trainers and samplers stops mattering.

glibc returns each large tensor to the kernel when it is freed, and faults the next one in a page at a time. That can
be a third of a training step, so a slot keeps its freed memory, as torch's own allocator does on a GPU.
"""

import contextlib
import ctypes
import os
import resource
import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

MAX_ARREARS_S = 0.05
KEEP_MEMORY = {"arena_max": 1, "mmap_max": 0, "trim_threshold": 2**40, "hugetlb": 1}
"""Only the first arena can hold a large tensor without a mapping of its own."""
MEMORY_LIMITS = (resource.RLIMIT_AS, resource.RLIMIT_DATA)


class Pacer:
    def __init__(self, cpu_share: float | None) -> None:
        self._share = cpu_share
        self._behind_s = 0.0
        """Time lost to oversleeping, or to waiting for a core while other slots had them. Later pauses make it up."""

    def timed(self, work: Callable[[], T]) -> tuple[T, float]:
        """Do the work, and pause until it has taken `cpu time / share`. Return its result and the time taken."""
        started = time.perf_counter()
        cpu_started = time.thread_time()
        result = work()
        if self._share:
            due = started + (time.thread_time() - cpu_started) / self._share - self._behind_s
            time.sleep(max(0.0, due - time.perf_counter()))
            self._behind_s = min(time.perf_counter() - due, MAX_ARREARS_S)
        return result, time.perf_counter() - started


def keeping_environment() -> dict[str, str]:
    """Return the environment that makes a new process keep its freed memory, unless the user has set their own.

    Under a `ulimit` on memory nothing is kept, as a heap that had once reached the limit would leave Python no room.
    """
    limited = any(resource.getrlimit(kind)[0] != resource.RLIM_INFINITY for kind in MEMORY_LIMITS)
    ours = ":".join(f"glibc.malloc.{name}={value}" for name, value in KEEP_MEMORY.items())
    return {"GLIBC_TUNABLES": os.environ.get("GLIBC_TUNABLES", "" if limited else ours)}


def give_back_memory() -> None:
    with contextlib.suppress(AttributeError):  # another C library, which kept nothing
        ctypes.CDLL(None).malloc_trim(0)
