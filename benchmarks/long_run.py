"""The peak memory of commands on a run of 100,000 steps: `python -m benchmarks.long_run FOLDER [COMMAND...]`.

The commands are `report`, `tune`, `resume`, `advise` and `calibrate`, and the default is all five. The run is a short
real one of the quickstart, with its steps repeated and its batches enlarged, so that `steps.jsonl` is over 1 GiB. It is
built in FOLDER once and then reused. Delete FOLDER afterwards, as it takes about 1.5 GB.
"""

import json
import shutil
import sys
from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter

from benchmarks.command_line import run_command
from benchmarks.tables import print_table
from benchmarks.timed_process import timed_python
from trimtab.config.shipped import shipped_folder
from trimtab.records.reading import read_records, read_summary

JOB = shipped_folder("examples") / "quickstart/job.toml"
SHORT_STEPS = 20
BATCH_GROUPS = 320
TARGET_MIB = 1e9 / 2**20
KEYS = ("cluster.slots=2", "train.max_groups=1000000000")

Record = dict[str, Any]


def run_arguments(folder: Path, steps: int) -> list[object]:
    return ["run", JOB, "--out", folder, *(f"--set={key}" for key in (*KEYS, f"train.steps={steps}"))]


def build(short: Path, long: Path, steps: int) -> None:
    """Writes a finished run of so many steps, whose checkpoint is the short run's."""
    draft = long.with_suffix(".part")
    shutil.rmtree(draft, ignore_errors=True)
    shutil.copytree(short, draft)
    lap = [_enlarged(step) for step in read_records(short / "steps.jsonl")]
    time_s = _write_steps(draft / "steps.jsonl", lap, steps)
    _write_again(draft / "decisions.jsonl", range(1, steps))
    _write_again(draft / "samples.jsonl", range(1, steps, 5))
    _move_checkpoint(draft, steps, time_s)
    (draft / "summary.json").write_text(json.dumps(read_summary(short) | {"steps": steps, "wall_s": time_s}))
    draft.rename(long)


def _enlarged(step: Record) -> Record:
    factor = BATCH_GROUPS / step["groups"]
    lists = {key: list(islice(cycle(step[key]), BATCH_GROUPS)) for key in ("response_tokens", "prompt_ids")}
    counts = {key: round(factor * step[key]) for key in ("groups", "batch_groups", "skipped_groups", "computed_tokens")}
    return step | lists | counts


def _texts_without(records: list[Record], *keys: str) -> Iterator[str]:
    """Repeats the records for ever, each as JSON without these keys and without its opening brace."""
    return cycle([json.dumps({key: each[key] for key in each if key not in keys})[1:] for each in records])


def _write_steps(path: Path, lap: list[Record], steps: int) -> float:
    time_s = 0.0
    with path.open("w") as file:
        for number, step, rest in zip(range(1, steps + 1), cycle(lap), _texts_without(lap, "step", "time_s")):
            time_s += step["interval_s"]
            file.write(f'{{"step": {number}, "time_s": {time_s}, {rest}\n')
    return time_s


def _write_again(path: Path, numbers: range) -> None:
    texts = _texts_without(read_records(path), "step")
    with path.open("w") as file:
        file.writelines(f'{{"step": {number}, {rest}\n' for number, rest in zip(numbers, texts, strict=False))


def _move_checkpoint(run: Path, step: int, time_s: float) -> None:
    *older, last = sorted(run.glob("checkpoints/step-*"))
    for path in older:
        shutil.rmtree(path)
    state = json.loads((last / "run.json").read_text())
    sizes = {name: (run / f"{name}.jsonl").stat().st_size for name in state["progress"]["records"]}
    state["progress"] |= {"step": step, "time_s": time_s, "wall_s": time_s, "records": sizes}
    (last / "run.json").write_text(json.dumps(state))
    last.rename(last.with_name(f"step-{step:06}"))


def main(
    folder: Path, names: Annotated[list[str] | None, Argument(metavar="COMMAND")] = None, steps: int = 100_000
) -> None:
    short = folder / "short"
    long = folder / f"long-{steps}"
    if not short.exists():
        timed_python("-m", "trimtab", *run_arguments(short, SHORT_STEPS))
    if not long.exists():
        build(short, long, steps)
    commands: dict[str, list[object]] = {
        "report": ["report", long, "--out", folder / "report.html"],
        "tune": ["tune", long, "--trials", 0, "--out", folder / "policy.toml"],
        "resume": [*run_arguments(long, read_summary(long)["steps"] + 2), "--resume"],
        "advise": ["advise", long],
        "calibrate": ["calibrate", long, "--out", folder / "scenario.toml"],
    }
    names = names or list(commands)
    if unknown := set(names) - set(commands):
        raise BadParameter(f"{min(unknown)} is not one of {', '.join(commands)}")
    print(f"{steps:,} steps; steps.jsonl has {(long / 'steps.jsonl').stat().st_size / 2**30:.2f} GiB.")
    usages = {name: timed_python("-m", "trimtab", *commands[name]) for name in names}
    rows = [[name, *usage.cells()] for name, usage in usages.items()]
    print_table(["command", "time", "peak memory of its largest process"], rows)
    if any(usage.peak_mib >= TARGET_MIB for usage in usages.values()):
        sys.exit("The target is under 1 GB.")


if __name__ == "__main__":
    run_command(__doc__, main)
