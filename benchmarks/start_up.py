"""Where the time before a tiny run's first step goes: `python -m benchmarks.start_up [TRIMTAB_COMMAND]`.

It watches only what any release shows: the files that appear in the run folder.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from benchmarks.tables import print_table
from trimtab.config.shipped import shipped_folder
from trimtab.records.run_folder import read_records

REPEATS = 3
STAGES = ("job checked", "Ray and a worker up", "models loaded", "first step", "exit")


def stage_ends_s(command: str, slots: int) -> list[float]:
    """Run the quickstart for one step, and return the seconds from the command to the end of each stage."""
    with tempfile.TemporaryDirectory() as scratch:
        out, job = Path(scratch) / "run", shipped_folder("examples") / "quickstart/job.toml"
        arguments = [command, "run", str(job), f"--out={out}", "--set=train.steps=1", f"--set=cluster.slots={slots}"]
        signs = {
            "job checked": lambda: (out / "job.toml").exists(),
            "Ray and a worker up": lambda: any(out.glob("logs/slot-*.log")),
            "first step": lambda: (out / "steps.jsonl").exists() and (out / "steps.jsonl").stat().st_size,
        }
        started, ends = time.monotonic(), {}
        with subprocess.Popen(arguments, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
            while process.poll() is None:
                ends = {stage: time.monotonic() - started for stage, sign in signs.items() if sign()} | ends
                time.sleep(0.05)
        ends["exit"] = time.monotonic() - started
        ends["models loaded"] = ends["first step"] - read_records(out / "steps.jsonl")[0]["time_s"]
    return [ends[stage] for stage in STAGES]


def main(command: str) -> None:
    rows = []
    for slots in (1, 2, 4):
        runs = [stage_ends_s(command, slots) for _ in range(REPEATS)]
        rows.append([slots, *(f"{median(seconds):.1f} s" for seconds in zip(*runs, strict=True))])
    print_table(["slots", *STAGES], rows)


if __name__ == "__main__":
    main(sys.argv[1] if sys.argv[1:] else str(Path(sys.executable).with_name("trimtab")))
