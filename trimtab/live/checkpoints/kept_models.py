"""The run's `models/` folder, which has the model of every Nth step and of the best evaluation.

What belongs there follows from the run's records and the job, so a resume or a rollback needs no further state.
"""

import math
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from trimtab.config.job import Train
from trimtab.live.checkpoints.own_files import FOR_ITS_SCORE, link_or_copy, new_draft, rename_aside, retire_model, sweep
from trimtab.live.checkpoints.store import step_folder, step_folders, step_of
from trimtab.records.comparable_scores import comparable_evals

RUIN_ERRORS = 4.0
"""A final score that is so many standard errors below the best of a run's is not bad luck."""


class HeldOutScore(NamedTuple):
    reward: float
    error: float
    """The standard error, or 0 if one prompt gives none."""


class Ruin(NamedTuple):
    good_step: int
    """The latest step that scored within an error of the highest. It is 0 for the start."""
    kept_step: int | None
    """A kept model that is as good, if there is one."""
    cause: str


class KeptModels:
    def __init__(self, run_folder: Path) -> None:
        self._run = run_folder
        self._folder = run_folder / "models"

    def path(self, step: int) -> Path:
        return step_folder(self._folder, step)

    def steps(self) -> list[int]:
        return [step_of(path) for path in step_folders(self._folder)]

    def scores(self) -> dict[int, HeldOutScore]:
        """The held-out scores that may choose the best model, by step. An evaluation during which the weights
        changed describes no one model, and a partial one doesn't describe the set."""
        exact = (each for each in comparable_evals(self._run) if each.get("last_step") == each["step"])
        whole = (each for each in exact if not each.get("partial"))
        return {each["step"]: HeldOutScore(each["reward_mean"], each.get("reward_error") or 0.0) for each in whole}

    def best(self, among: Iterable[int]) -> int | None:
        """The latest of these trained steps whose held-out reward is within a standard error of the highest.

        The highest of many noisy scores is mostly the luckiest, and a later model has usually learnt more. Models that
        are no longer kept count towards the highest, or a slow fall would take the best down with it.
        """
        scores = self.scores()
        steps = [step for step in among if step and step in scores]
        if not steps:
            return None
        top = max(score for step, score in scores.items() if 0 < step <= max(steps))
        if not top.error:  # as when the task is solved, and more training can only harm other skills
            return max(sorted(steps), key=scores.__getitem__)
        enough = min(top.reward - top.error, max(scores[step].reward for step in steps))
        return max(step for step in steps if scores[step].reward >= enough)

    def ruin(self, step: int, lowest_reward: float = 0.0) -> Ruin | None:
        """Whether this step's model has surely lost half of the highest score before it.

        Scores count from 0, or from `lowest_reward` if that is less. A run may never have seen its reward's floor.
        """
        scores = self.scores()
        earlier = [each for each in scores if each < step]
        if step not in scores or not earlier:
            return None
        top_step = max(earlier, key=scores.__getitem__)
        before, after = scores[top_step], scores[step]
        error = math.hypot(before.error, after.error)
        is_sure = error > 0 and before.reward - after.reward > RUIN_ERRORS * error
        if not is_sure or after.reward >= (before.reward + min(lowest_reward, 0.0)) / 2:
            return None
        as_good = [each for each in earlier if scores[each].reward >= before.reward - before.error]
        cause = f"the held-out reward fell from {before.reward:.3g} at step {top_step} to {after.reward:.3g}"
        return Ruin(max(as_good), self.best(set(as_good) & set(self.steps())), cause)

    def is_due(self, step: int, settings: Train, evaluated: bool) -> bool:
        """`evaluated` says whether this step may have been evaluated, which saves reading the records at the others."""
        if self.path(step).exists():
            return False
        if _is_nth(step, settings):
            return True
        return evaluated and settings.keep_best and step == self.best([step, *self.steps()])

    def link(self, model: Path, step: int, settings: Train) -> None:
        """Keep a model that is on disk already. Its files are never changed in place, so they can be shared."""
        draft = new_draft(self._folder)
        shutil.copytree(model, draft, copy_function=link_or_copy)
        self.mark(draft, step, settings)
        draft.rename(self.path(step))

    def copy(self, step: int, folder: Path) -> None:
        """Share a kept model's files with a new folder."""
        draft = new_draft(folder.parent)
        unmarked = shutil.ignore_patterns(FOR_ITS_SCORE)
        shutil.copytree(self.path(step), draft, ignore=unmarked, copy_function=link_or_copy)
        draft.rename(folder)

    def mark(self, draft: Path, step: int, settings: Train) -> None:
        """Only a model that is marked as kept for its score is ever deleted, whatever a resumed job's interval is."""
        if not _is_nth(step, settings):
            (draft / FOR_ITS_SCORE).touch()

    def prune(self, checkpoint_steps: Iterable[int]) -> None:
        """Remove the models that were the best and no longer are. The best up to each checkpoint stays too, as it
        would be the best again if the run went back there, and the checkpoint's own step may then be scored anew."""
        steps = self.steps()
        scores = self.scores()
        ends = [math.inf, *(step - back for step in checkpoint_steps for back in (0, 1))]
        wanted = {self.best(step for step in steps if step <= end) for end in ends}
        for step in steps:
            if step in scores and step not in wanted and (self.path(step) / FOR_ITS_SCORE).exists():
                retire_model(self.path(step))
        sweep(self._folder)

    def keep_for_good(self) -> None:
        """Later scores will be measured in another way, so none of them can show that these models are outdone."""
        for step in self.steps():
            (self.path(step) / FOR_ITS_SCORE).unlink(missing_ok=True)

    def undo_after(self, step: int) -> dict[Path, Path]:
        """Later steps will be taken again, with other results, so their models must not pass for the new ones."""
        return {self.path(later): rename_aside(self.path(later), "undone") for later in self.steps() if later > step}


def _is_nth(step: int, settings: Train) -> bool:
    every = settings.keep_model_every_steps
    return bool(step and every and step % every == 0)
