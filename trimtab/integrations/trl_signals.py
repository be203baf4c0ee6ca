"""Gathers the controller's signals from a TRL trainer, without changing what it computes."""

import math
import time
from collections.abc import Callable
from contextlib import nullcontext
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from trimtab.integrations.torch import GradientNoise
from trimtab.integrations.trl_gain import GrpoGain, can_measure_gain
from trimtab.integrations.trl_internals import CALCULATE_REWARDS, GENERATE_AND_SCORE, reshard, training_metrics
from trimtab.integrations.wrapping import FLOOR_EVERY_PROBES, nudge_embeddings, wrap

PROBE_ROWS = 8
PROBE_TOKENS = 64
"""The KL of a step is measured on the first tokens of this many completions."""


class StepSignals:
    """What both trainers give: timings, their own metrics, and the noise between parts of `part_size` micro-batches."""

    def __init__(self, trainer: Any, part_size: int, part_groups: int) -> None:
        self.trainer = trainer
        self.part_size = part_size
        self.part_groups = part_groups
        self.noise: GradientNoise | None = None
        self._began = self._unseen_s = self._sampling_s = 0.0
        self._micro_batches = 0
        self._half = 0
        """The micro-batches in the first half of a step whose noise is measured."""
        self._part_ends = list[float]()
        self._logged: dict[str, int] = {}
        self._grad_norm: Tensor | None = None
        wrap(trainer.accelerator, "clip_grad_norm_", self._clip)
        wrap(trainer, "get_batch_samples", self._get_batch)
        wrap(trainer, "training_step", self._training_step)
        if trainer.is_fsdp_enabled:
            wrap(trainer.accelerator, "no_sync", self._no_sync)

    def before_update(self, probes: bool) -> None:
        """The gradients are ready, and the weights are about to change."""

    def after_update(self) -> None:
        """The weights have changed."""

    def take(self) -> dict[str, Any]:
        """Return the signals of the step that has just ended. Its time leaves out logging, saving and evaluation."""
        step_s = _now() - self._began - self._unseen_s
        groups = max(1, self._micro_batches * self.part_groups // self.part_size)
        timings = {"step_s": step_s, "train_s": max(0.0, step_s - self._sampling_s), "groups": groups}
        ends = self._part_ends
        if len(ends) > 1:  # the first part also has a weight sync, if there is one
            parts_s = (ends[-1] - ends[0]) * len(ends) / (len(ends) - 1)
            timings["fixed_s"] = max(step_s - parts_s, step_s - (ends[-1] - self._began), 0.0)
        metrics = {
            "grad_norm": None if self._grad_norm is None else float(self._grad_norm),
            "entropy": self._mean("entropy"),
            "response_tokens_mean": self._mean("completions/mean_length"),
        }
        return timings | metrics | (self.noise.signals if self.noise else {})

    def _new(self, key: str) -> list[float]:
        """The values that this step has added to a metric. TRL logs a ratio as a pair."""
        values = training_metrics(self.trainer).get(key, [])[self._logged.get(key, 0) :]
        return [each[0] / each[1] if isinstance(each, tuple) else each for each in values if each != (0, 0)]

    def _mean(self, key: str) -> float | None:
        values = self._new(key)
        return fmean(values) if values else None

    def _clip(self, method: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        """The trainer takes the norm in this way even if it doesn't clip. A later call would see a clipped gradient."""
        norm = method(*arguments, **named)
        if self._grad_norm is None:
            self._grad_norm = norm
        return norm

    def _get_batch(self, method: Callable[..., Any], *arguments: Any) -> Any:
        self._logged = {key: len(values) for key, values in training_metrics(self.trainer).items()}
        self._grad_norm = None
        self._began = _now()
        self._unseen_s = 0.0
        self._micro_batches = 0
        self._part_ends = []
        samples, items = method(*arguments)
        self._sampling_s = _now() - self._began
        if self.noise:
            parts = len(samples) // self.part_size
            self._half = parts // 2 * self.part_size
            scaler = self.trainer.accelerator.scaler
            loss_scale = scaler.get_scale() if scaler else 1.0
            # A rank's share of one part may split groups, so one part is never compared across ranks.
            self.noise.begin(parts if parts > 1 else 0, parts * self.part_groups, loss_scale)
        return samples, items

    def _no_sync(self, method: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        """FSDP has a gradient to copy only once it is reduced, which the trainer puts off until the step's end."""
        return nullcontext() if self._micro_batches + 1 == self._half else method(*arguments, **named)

    def _training_step(self, method: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        loss = method(*arguments, **named)
        self._micro_batches += 1
        if self.noise and self._micro_batches % self.part_size == 0:
            self._part_ends.append(_now())
            self.noise.part_done()
        return loss


class GrpoSignals(StepSignals):
    """A part is one generation, since TRL mixes a generation's groups among its micro-batches."""

    def __init__(self, trainer: Any) -> None:
        args = trainer.args
        super().__init__(trainer, args.steps_per_generation, args.generation_batch_size // args.num_generations)
        self._rewards: list[float] = []
        self._equal_groups = 0
        self._equal_share = 0.0
        self._newest: dict[str, Tensor] = {}
        self._probed: dict[str, Tensor] = {}
        self._before: Tensor | None = None
        self._drift: dict[str, float] = {}
        self._probes = 0
        self._newest_rewards = torch.empty(0)
        self._gain = GrpoGain(trainer) if can_measure_gain(trainer) else None
        wrap(trainer, GENERATE_AND_SCORE, self._generate)
        wrap(trainer, CALCULATE_REWARDS, self._score)

    def before_update(self, probes: bool) -> None:
        """The probe uses the last step's completions, because this step's own would move more than others do."""
        self._probed = self._probed or self._newest
        self._before = before = self._log_probabilities() if probes and self._probed else None
        rounds = self.trainer.accelerator.mixed_precision != "no" or self.trainer.model.dtype != torch.float32
        if before is not None and rounds:
            if self._probes % FLOOR_EVERY_PROBES == 0:
                self._drift["kl_floor"] = self._floor(before)
            self._probes += 1

    def after_update(self) -> None:
        before = self._before
        if before is not None:
            self._drift["step_kl"] = self._kl_from(before)
        self._probed = self._newest
        self._before = None

    def take(self) -> dict[str, Any]:
        signals = super().take() | self._drift | (self._gain.take() if self._gain else {})
        signals["rewards"] = self._rewards
        if self._rewards:  # one generation may serve several steps, or a step may have several
            self._equal_share = self._equal_groups / len(self._rewards)
        signals["equal_groups"] = math.floor(self._equal_share * signals["groups"])
        self._rewards = []
        self._equal_groups = 0
        self._drift = {}
        return signals

    def _generate(self, method: Callable[..., Any], inputs: Any) -> Any:
        began = _now()
        output = method(inputs)
        if self.trainer.model.training:
            self._sampling_s += _now() - began
            rows = slice(None, None, max(1, len(output["prompt_ids"]) // PROBE_ROWS))
            text_only = "pixel_values" not in output
            keys = ("prompt_ids", "prompt_mask", "completion_ids", "completion_mask", "tool_mask") if text_only else ()
            self._newest = {key: output[key][rows][:PROBE_ROWS] for key in keys if key in output}
            if self._gain:
                self._gain.generated(output, self._newest_rewards)
        return output

    def _score(self, method: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        by_function = method(*arguments, **named)
        if self.trainer.model.training:
            rewards = (by_function * self.trainer.reward_weights.to(by_function.device)).nansum(dim=1)
            rewards[by_function.isnan().all(dim=1)] = torch.nan
            groups = rewards.view(-1, self.trainer.num_generations)
            self._newest_rewards = groups
            self._rewards += groups.nanmean(dim=1).tolist()
            differs = groups.nan_to_num(-math.inf).amax(dim=1) > groups.nan_to_num(math.inf).amin(dim=1)
            self._equal_groups += int((~differs).sum())
        return by_function

    def _kl_from(self, before: Tensor) -> float:
        """It is NaN if no token counts. The pass is made even then, because under FSDP every rank must make it."""
        return float((before.exp() * (before - self._log_probabilities())).nansum(-1).mean().clamp(min=0))

    def _floor(self, before: Tensor) -> float:
        with nudge_embeddings(self.trainer.model):
            return self._kl_from(before)

    @torch.no_grad()
    def _log_probabilities(self) -> Tensor:
        """The model's whole distribution at each probed token. It draws no random number, as dropout is off."""
        began = _now()
        probed = self._probed
        trainer = self.trainer
        scored = (probed["completion_mask"] * probed.get("tool_mask", 1))[:, :PROBE_TOKENS].bool()
        tokens, mask = (
            torch.cat([probed[f"prompt_{key}"], probed[f"completion_{key}"][:, : scored.shape[1] - 1]], 1)
            for key in ("ids", "mask")
        )
        modes = {module: module.training for module in trainer.model.modules()}
        trainer.model.eval()
        try:
            logits = trainer.model(
                input_ids=tokens, attention_mask=mask, logits_to_keep=scored.shape[1], use_cache=False
            ).logits
        finally:
            reshard(trainer.model)
            for module, training in modes.items():
                module.training = training
        result = torch.log_softmax(logits[:, -scored.shape[1] :][scored].float() / trainer.temperature, -1)
        self._unseen_s += _now() - began
        return result


class AsyncGrpoSignals(StepSignals):
    """Its micro-batches are cut by tokens, so each counts as one group. The rest comes from the trainer's metrics."""

    def __init__(self, trainer: Any) -> None:
        super().__init__(trainer, 1, 1)

    def take(self) -> dict[str, Any]:
        signals = super().take()
        sync_s = min(sum(self._new("perf/weight_sync_s")), signals["train_s"])
        own = {"train_s": signals["train_s"] - sync_s, "sync_s": sync_s, "rewards": self._new("reward")}
        return signals | own | {"staleness": self._mean("sample/staleness_mean")}


def _now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()
