"""Scores each answer of a data file against its own row and the next: `python -m benchmarks.math_reward FILE...`."""

import time
from pathlib import Path

from benchmarks.command_line import run_command
from benchmarks.tables import print_table
from trimtab.data.dataset import load_dataset
from trimtab.episodes.rewards.builtin import math


def row_for(path: Path) -> list[object]:
    dataset = load_dataset(str(path.resolve()), None, None)
    started = time.monotonic()
    answers = [str(dataset.answer(row)) for row in range(len(dataset))]
    finals = [answer.rpartition("####")[2].strip().replace(",", "") for answer in answers]
    own = sum(math(answer, answer) for answer in answers)
    stated = sum(math(f"So the answer is {final}.", answer) for answer, final in zip(answers, finals, strict=True))
    other = sum(math(answers[row - 1], answers[row]) for row in range(len(answers)) if finals[row - 1] != finals[row])
    each_ms = 1e3 * (time.monotonic() - started) / (3 * len(answers))
    return [path.name, len(answers), int(own), int(stated), int(other), f"{each_ms:.1f} ms"]


def main(files: list[Path]) -> None:
    header = ["file", "rows", "own answer scores 1", "in a sentence", "a different answer scores 1", "a response"]
    print_table(header, [row_for(path) for path in files])


if __name__ == "__main__":
    run_command(__doc__, main)
