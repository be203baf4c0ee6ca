"""Where the time before a tiny run's first step goes: `python -m benchmarks.start_up`.

A stage ends when its file appears in the run folder. Each figure is the median of three runs.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from benchmarks.command_line import run_command
from benchmarks.runs import EXAMPLES, steps_of
from benchmarks.tables import print_table

TRIMTAB = Path(sys.executable).with_name("trimtab")
JOB = EXAMPLES / "quickstart/job.toml"
REPEATS = 3
STAGES = ("job checked", "Ray and a worker up", "models loaded", "first step", "exit")


def stage_ends_s(slots: int) -> list[float]:
    """Run the quickstart for one step, and return the seconds from the command to the end of each stage."""
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch) / "run"
        arguments = [TRIMTAB, "run", JOB, f"--out={out}", "--set=train.steps=1", f"--set=cluster.slots={slots}"]
        signs = {
            "job checked": lambda: (out / "job.toml").exists(),
            "Ray and a worker up": lambda: any(out.glob("logs/slot-*.log")),
            "first step": lambda: (out / "steps.jsonl").exists() and (out / "steps.jsonl").stat().st_size,
        }
        started = time.monotonic()
        ends: dict[str, float] = {}
        with subprocess.Popen(arguments, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
            while process.poll() is None:
                for stage, sign in signs.items():
                    if sign():
                        ends.setdefault(stage, time.monotonic() - started)
                time.sleep(0.05)
        ends["exit"] = time.monotonic() - started
        ends["models loaded"] = ends["first step"] - steps_of(out)[0].time_s
    return [ends[stage] for stage in STAGES]


def main() -> None:
    rows = []
    for slots in (1, 2, 4):
        runs = [stage_ends_s(slots) for _ in range(REPEATS)]
        rows.append([slots, *(f"{median(seconds):.1f} s" for seconds in zip(*runs, strict=True))])
    print_table(["slots", *STAGES], rows)


if __name__ == "__main__":
    run_command(__doc__, main)
