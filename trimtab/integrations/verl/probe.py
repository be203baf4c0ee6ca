"""Measures a step's KL in a job that has no stale samples to show it, by scoring a few responses before and after."""

import math
from typing import Any

from torch import Tensor
from verl.utils.tensordict_utils import assign_non_tensor
from verl.workers.utils.padding import response_from_nested

from trimtab.integrations.verl import engine
from trimtab.integrations.verl.internals import on_engines, rows_of
from trimtab.integrations.verl.job import VerlJob
from trimtab.integrations.wrapping import FLOOR_EVERY_PROBES

ROWS = 64


class Probe:
    """It uses the last step's responses, because this step's own would move more than others do."""

    def __init__(self, trainer: Any, job: VerlJob) -> None:
        self._trainer = trainer
        self._job = job
        self._rows: Any = None
        self._before: Tensor | None = None
        self._probes = 0
        self._signals: dict[str, float] = {}

    def before_updates(self, batch: Any) -> None:
        if self._rows is None:
            self._keep(batch)
        self._before = before = self._log_probabilities()
        if self._probes % FLOOR_EVERY_PROBES == 0:
            on_engines(self._trainer, engine.nudge)
            try:
                self._signals["kl_floor"] = self._kl_from(before)
            finally:
                on_engines(self._trainer, engine.end_nudge)
        self._probes += 1

    def after_updates(self, batch: Any) -> None:
        if self._before is not None:
            self._signals["step_kl"] = self._kl_from(self._before)
        self._before = None
        self._keep(batch)

    def take(self) -> dict[str, float]:
        signals, self._signals = self._signals, {}
        return signals

    def _keep(self, batch: Any) -> None:
        multiple = self._job.scored_rows
        count = min(len(batch), math.ceil(ROWS / multiple) * multiple)
        self._rows = rows_of(batch, batch.keys[:: len(batch) // count][:count])
        temperature = self._job.rollout.temperature
        assign_non_tensor(self._rows, calculate_entropy=False, compute_loss=False, temperature=temperature)

    def _log_probabilities(self) -> Tensor:
        scored = self._trainer.actor_rollout_wg.compute_log_prob(self._rows.copy())
        generated = self._rows["loss_mask"]
        return response_from_nested(scored["log_probs"], generated).values()[generated.values().bool()].double()

    def _kl_from(self, before: Tensor) -> float:
        log_ratios = self._log_probabilities() - before
        return float((log_ratios.expm1() - log_ratios).mean())
