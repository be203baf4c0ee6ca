"""The warnings that say which parts of a log were not read."""

from collections.abc import Collection, Iterable
from itertools import pairwise
from statistics import multimode

from trimtab.monitoring.formatting import counted

MOST_LISTED = 5


def unread_steps(read: Iterable[int], logged: Iterable[int], repeated: Collection[int]) -> list[str]:
    """Warns of steps that were logged but not read, that are absent, or that were logged again with other figures."""
    read = set(read)
    warnings = []
    if incomplete := set(logged) - read:
        steps = f"{len(incomplete):,} of {counted(len(read) + len(incomplete), 'step')}"
        warnings.append(f"The timings of {steps} are cut off or incomplete, and were left out: {_listed(incomplete)}.")
    if gaps := _gaps(sorted(read | incomplete)):
        absent = counted(sum(gaps.values()), "step")
        warnings.append(f"The log skips {absent}, after {_listed(gaps)}. The figures cover only the steps that it has.")
    if repeated:
        warnings.append(f"The log repeats {_listed(repeated)}, as after a restart. Only the last attempt was read.")
    return warnings


def unread_lines(count: int) -> list[str]:
    return [f"Left out {counted(count, 'line')} with timings that are cut off or damaged."] if count else []


def usual_stride(numbers: list[int]) -> int:
    """The usual difference between sorted step numbers. A run may log only every tenth step."""
    return min(multimode(after - before for before, after in pairwise(numbers)), default=1)


def _gaps(numbers: list[int]) -> dict[int, int]:
    """How many steps are absent after each of the sorted step numbers that a gap follows."""
    stride = usual_stride(numbers)
    absent = {before: (after - before) // stride - 1 for before, after in pairwise(numbers)}
    return {before: count for before, count in absent.items() if count > 0}


def _listed(numbers: Collection[int]) -> str:
    noun = "steps" if len(numbers) > 1 else "step"
    listed = ", ".join(map(str, sorted(numbers)[:MOST_LISTED]))
    more = f" and {len(numbers) - MOST_LISTED:,} more" if len(numbers) > MOST_LISTED else ""
    return f"{noun} {listed}{more}"
