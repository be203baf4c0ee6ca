"""A report's time and size on 10,000 steps: `python -m benchmarks.report`. Run nothing else on the machine meanwhile.

The steps are those of a simulated run on 64 GPUs, repeated, with the files and fields of a real run added.
"""

import json
import random
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from benchmarks.command_line import run_command
from benchmarks.speed import SCENARIOS, command_s
from benchmarks.tables import print_table
from controller.policy import Policy
from trimtab.simulation.records import Records
from trimtab.simulation.scenario import load_scenario
from trimtab.simulation.simulate import simulate

STEPS = 10_000
TARGET_S = 10
TARGET_MB = 10


def write_long_run(folder: Path, short: Records) -> None:
    rng = random.Random(0)
    lap = len(short.decisions)
    steps, decisions = [], []
    for index in range(STEPS):
        laps, at = divmod(index, lap)
        time_s = laps * short.steps[lap - 1].time_s + short.steps[at].time_s
        step = short.steps[at].to_json()
        step |= {"step": index + 1, "time_s": time_s, "reward_mean": rng.gauss(index / STEPS, 0.05)}
        step |= {"predicted_goodput": rng.random(), "measured_goodput": rng.random()}
        step["prompt_ids"] = rng.sample(range(10**6), step["groups"])
        del step["progress"]
        steps.append(step)
        decisions.append(short.decisions[at].to_json() | {"step": index + 1})
    sample = {"row": 0, "prompt": [{"role": "user", "content": "Is x < y? " * 100}], "response": "So x < y. " * 1000}
    files = {
        "steps": steps,
        "decisions": decisions,
        "samples": (sample | {"step": step["step"], "reward": n % 2} for step in steps[::10] for n in range(4)),
        "evals": (_moment(step) | {"reward_mean": step["reward_mean"], "prompts": 256} for step in steps[::50]),
        "faults": (_moment(step) | {"what": "a sampler died", "recovery_s": 20.0} for step in steps[500::1000]),
    }
    folder.mkdir()
    for name, records in files.items():
        _write(folder / f"{name}.jsonl", records)


def _moment(step: dict[str, Any]) -> dict[str, Any]:
    return {"step": step["step"], "time_s": step["time_s"]}


def _write(path: Path, records: Iterable[dict[str, Any]]) -> None:
    with path.open("w") as file:
        file.writelines(json.dumps(record) + "\n" for record in records)


def main() -> None:
    short = Records()
    simulate(load_scenario(SCENARIOS / "growing-64.toml", []), Policy(), 0, [short])
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "run")
        out = Path(scratch, "report.html")
        write_long_run(folder, short)
        read_mb = sum(file.stat().st_size for file in folder.iterdir()) / 1e6
        seconds = command_s("report", folder, "--out", out)
        page_mb = out.stat().st_size / 1e6
    row = [f"{STEPS:,}", f"{read_mb:.0f} MB", f"{seconds:.1f} s", f"{page_mb:.1f} MB"]
    print_table(["steps", "run folder", "time", "page"], [row])
    if seconds >= TARGET_S or page_mb >= TARGET_MB:
        sys.exit(f"The target is under {TARGET_S} s and under {TARGET_MB} MB.")


if __name__ == "__main__":
    run_command(__doc__, main)
