"""A plain `transformers` step on padded rows, which the GPU check compares the trainer with."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

from trainer.batch import Group, Sample, advantages
from trainer.config import LossConfig


class PaddedTrainer:
    """It has float32 weights and computes in `dtype`, as the trainer does, and shares no code with it."""

    def __init__(self, folder: str, device: str, dtype: torch.dtype, pass_tokens: int) -> None:
        self.model: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, use_kernels=False)
        self.model.to(device).train()
        self._device = device
        self._dtype = dtype
        self._pass_tokens = pass_tokens
        self._optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.0, fused=True)

    def gradient(self, groups: list[Group]) -> dict[str, Tensor]:
        """Rows are taken in order, as many to a pass as the budget allows once they are padded."""
        rows = [row for group in groups for row in zip(group, advantages(group), strict=True)]
        total = sum(len(sample.logprobs) for sample, _ in rows)
        self.model.zero_grad()
        while rows:
            count = 1
            while count < len(rows) and _padded_size(rows[: count + 1]) <= self._pass_tokens:
                count += 1
            (self._loss(rows[:count]) / total).backward()
            rows = rows[count:]
        return {name: weight.grad for name, weight in self.model.named_parameters()}

    def step(self, groups: list[Group]) -> None:
        self.gradient(groups)
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self._optimizer.step()

    def _loss(self, rows: list[tuple[Sample, float]]) -> Tensor:
        """The default loss. No token of a random model is likely enough to leave the trust region."""
        tokens = pad_sequence([torch.from_numpy(sample.tokens) for sample, _ in rows], batch_first=True)
        tokens = tokens.to(self._device, torch.int64)
        with torch.autocast(self._device, self._dtype, enabled=self._dtype != torch.float32):
            logits = self.model(input_ids=tokens[:, :-1], use_cache=False).logits
        chosen = -torch.nn.functional.cross_entropy(
            logits.flatten(0, 1).float(), tokens[:, 1:].flatten(), reduction="none"
        )
        losses = []
        for row, (sample, advantage) in zip(chosen.view(len(rows), -1), rows, strict=True):
            logprobs = row[: len(sample.tokens) - 1][-len(sample.logprobs) :]
            ratios = (logprobs.detach() - torch.from_numpy(sample.logprobs).to(self._device)).exp()
            losses.append(-advantage * (ratios.clamp(max=LossConfig.max_importance_weight) * logprobs).sum())
        return torch.stack(losses).sum()


def _padded_size(rows: list[tuple[Sample, float]]) -> int:
    return len(rows) * max(len(sample.tokens) for sample, _ in rows)
