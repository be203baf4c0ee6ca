"""Finds how a resumed job differs from the one that wrote a checkpoint, and which scores that puts out of use."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import Any

from controller.signals.gain import GainCurve
from controller.signals.gain_sum import GainSum
from trimtab.config.job import Job
from trimtab.live.checkpoints.fingerprints import fingerprints_of
from trimtab.live.checkpoints.progress import Progress, Rewards, identity_of
from trimtab.preflight.checks import CheckedJob
from trimtab.records.comparable_scores import MOVES_HELD_OUT_SCORES, MOVES_TRAINING_REWARDS, NAMED_BY

Changed = dict[str, tuple[Any, Any]]


@dataclass(frozen=True)
class Change:
    changed: Changed
    """The old and the new value of each key of the job, and of each fingerprint, that differs."""

    @property
    def training_comparable(self) -> bool:
        return MOVES_TRAINING_REWARDS.isdisjoint(self.changed)

    @property
    def held_out_comparable(self) -> bool:
        return MOVES_HELD_OUT_SCORES.isdisjoint(self.changed)

    def applied_to(self, start: Progress) -> Progress:
        """Forget what earlier rewards showed, and have the held-out set scored anew, as far as each has changed."""
        if not self.training_comparable:
            health = start.health.afresh(start.step)
            signals = replace(start.controller.signals, health=health, gain_sum=GainSum(), gain_curve=GainCurve())
            start = replace(start, controller=replace(start.controller, signals=signals))
            start = replace(start, rewards=Rewards(), position=replace(start.position, records=(), returns=()))
        if not self.held_out_comparable:
            start = replace(start.with_health(start.health.without_held_out()), evaluating=True)
        return start

    def record(self, step: int, evals: int) -> dict[str, Any]:
        """The line for `resumes.jsonl`. `evals` counts the records of `evals.jsonl` from before the resume."""
        return {
            "step": step,
            "changed": self.changed,
            "comparable": self.training_comparable and self.held_out_comparable,
            "training_comparable": self.training_comparable,
            "held_out_comparable": self.held_out_comparable,
            "evals": evals,
        }


class Changes:
    def __init__(self, checked: CheckedJob, earlier_job: Mapping[str, Any] | None = None) -> None:
        """`earlier_job` is the folder's `job.toml`, which stands in if a checkpoint doesn't have its job."""
        held_out = checked.held_out.dataset if checked.held_out else None
        self._job = checked.job
        self._earlier_job = earlier_job or {}
        self._identity = identity_of(checked)
        self._fingerprints = fingerprints_of(checked.job, checked.model, checked.train.dataset, held_out)

    def since(self, start: Progress) -> Change:
        changed = changed_keys(start.job or self._earlier_job, self._job)
        for what, now in self._fingerprints.items():
            before = start.fingerprints.get(what, now)
            if before != now:
                changed[what] = before, now
        if start.fingerprints:
            return Change(changed)
        for what, keys in NAMED_BY.items():
            pairs = (changed[key] for key in keys if key in changed)
            renamed = any(_without_folders(old) != _without_folders(new) for old, new in pairs)
            if renamed and what in self._fingerprints:
                changed[what] = None, self._fingerprints[what]
        return Change(changed)

    def stamped(self, start: Progress) -> Progress:
        """Return a state as this job's. A held-out set that the job has dropped is remembered, as its scores stay."""
        job = self._job.model_dump(mode="json", exclude_none=True)
        return replace(start, identity=self._identity, job=job, fingerprints=start.fingerprints | self._fingerprints)


def changed_keys(before: Mapping[str, Any], job: Job) -> Changed:
    """`--set` isn't remembered, so a key can change by accident."""
    changed: Changed = {}
    for name, section in job:
        if not before or section is None or name in ("format_version", "start"):
            continue
        values = section.model_dump(mode="json", exclude_none=True)
        for key, field in type(section).model_fields.items():
            old = before.get(name, {}).get(key, None if field.is_required() else field.default)
            if old != values.get(key):
                changed[f"{name}.{key}"] = old, values.get(key)
    return changed


def _without_folders(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_folders(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_without_folders, value))
    return PurePath(value).name if isinstance(value, str) else value
