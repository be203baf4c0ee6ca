"""The fixed sample of each held-out set that every evaluation scores, and the rows that it had to pass over."""

from dataclasses import dataclass, field

import numpy as np

from trimtab.data.dataset import Dataset, row_text
from trimtab.data.prompts import Prompts

MIN_SCORED_SHARE = 0.5
"""A score that rests on less than this share of the rows drawn doesn't stand for its set."""


@dataclass
class HeldOutSample:
    tokens: dict[int, list[int]] = field(default_factory=dict)
    """The prompt of each row to score."""
    too_long: int = 0
    unusable: int = 0
    """The rows that have no answer, or that the template or the model can't take."""

    @property
    def drawn(self) -> int:
        return len(self.tokens) + self.too_long + self.unusable


class HeldOut:
    def __init__(self, prompts: Prompts, max_prompts: int, training: Dataset, whole_rows: bool = False) -> None:
        """With `whole_rows`, a row is in the training data only if all its columns are, as an environment sees them."""
        self.prompts = prompts
        self.dataset = prompts.dataset
        self.samples = {name: _draw(prompts, rows, max_prompts) for name, (_, rows) in self.dataset.parts.items()}
        rows = [row for sample in self.samples.values() for row in sample.tokens]
        self.in_training = _also_in(training, self.dataset, rows, whole_rows)
        """The rows of the samples that the run trains on too."""


def _draw(prompts: Prompts, rows: range, size: int) -> HeldOutSample:
    sample = HeldOutSample()
    for index in np.random.default_rng(0).permutation(len(rows)):
        row = rows[index]
        if tokens := prompts.fitting(row):
            sample.tokens[row] = tokens
        elif row in prompts.too_long:
            sample.too_long += 1
        else:
            sample.unusable += 1
        if len(sample.tokens) == size:
            break
    return sample


def _also_in(training: Dataset, held_out: Dataset, rows: list[int], whole_rows: bool) -> set[int]:
    trained = np.asarray(training.problem_hashes)
    alike = np.flatnonzero(np.isin(trained, [held_out.problem_hashes[row] for row in rows]))
    if whole_rows:
        trained_rows = {hash(_cells(training, row)) for row in map(int, alike)}
        return {row for row in rows if hash(_cells(held_out, row)) in trained_rows}
    trained_problems = set(np.unique(trained[alike]).tolist())
    return {row for row in rows if held_out.problem_hashes[row] in trained_problems}


def _cells(dataset: Dataset, row: int) -> str:
    """A row's own cells, without those that a mix adds."""
    part, number = dataset.locate(row)
    return row_text(part.row(number))
