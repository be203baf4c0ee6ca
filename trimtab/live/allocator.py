"""How a CPU slot's processes get their memory.

glibc hands each large tensor back to the kernel as it is freed, and the next one is faulted in a page at a time. That
can be a third of a training step. These settings make it keep what it has, as torch's own allocator does on a GPU.
"""

import contextlib
import ctypes
import os
import resource

KEEP_MEMORY = {"arena_max": 1, "mmap_max": 0, "trim_threshold": 2**40, "hugetlb": 1}
"""Only the first arena can hold a large tensor without a mapping of its own."""
MEMORY_LIMITS = (resource.RLIMIT_AS, resource.RLIMIT_DATA)


def keeping_environment() -> dict[str, str]:
    """For a process that is yet to start. The user's own setting wins.

    Under a `ulimit` on memory nothing is kept: a heap that had once reached the limit would leave Python no room.
    """
    limited = any(resource.getrlimit(kind)[0] != resource.RLIM_INFINITY for kind in MEMORY_LIMITS)
    ours = ":".join(f"glibc.malloc.{name}={value}" for name, value in KEEP_MEMORY.items())
    return {"GLIBC_TUNABLES": os.environ.get("GLIBC_TUNABLES", "" if limited else ours)}


def give_back_memory() -> None:
    with contextlib.suppress(AttributeError):  # another C library, which kept nothing
        ctypes.CDLL(None).malloc_trim(0)
