"""The torch engine: continuous batching for any `transformers` causal LM, on CPU or CUDA."""

import gc
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from sampler import cpu_attention, cpu_linear
from sampler.decoders import decoder_for
from sampler.drawing import draw_tokens, likeliest
from sampler.engine import Engine, EngineConfig
from sampler.kv_cache import SPARE_COLUMNS, SPARE_ROWS
from sampler.parked_prefixes import ParkedPrefixes
from sampler.rollout import Rollout

JOIN_TOKENS = 16384
"""The most context tokens prefilled in one step. Their states exist twice until they are copied into the cache."""


class TorchEngine(Engine):
    def __init__(self, config: EngineConfig, model: Any = None) -> None:
        """Given another engine's `model`, it computes with those weights, and has its own cache and random draws."""
        super().__init__(config)
        self._device = torch.device(config.device)
        torch.backends.cuda.enable_cudnn_sdp(False)  # it would build a plan for every new shape
        self._model = _loaded(config) if model is None else model
        self._shapes = {name: weight.shape for name, weight in self._model.named_parameters()}
        self._decoder = decoder_for(self._model)
        self._rows: list[Rollout] = []
        self._parked = ParkedPrefixes()
        self._generator = torch.Generator(self._device).manual_seed(config.seed)
        self.kv_capacity_tokens = self._kv_budget_bytes() // self._kv_bytes_per_token()

    @property
    def model(self) -> Any:
        return self._model

    def withdraw(self, rollouts: Iterable[Rollout]) -> None:
        """Remove these unfinished rollouts and their KV states. They can be submitted again."""
        leaving = set(map(id, rollouts))
        self._waiting = deque(rollout for rollout in self._waiting if id(rollout) not in leaving)
        for row in reversed(range(len(self._rows))):
            if id(self._rows[row]) in leaving:
                self._unseat(row)

    def read_back_weights(self) -> Iterator[tuple[str, Tensor]]:
        yield from self._model.named_parameters()

    def reseed(self, seed: int) -> None:
        self._generator.manual_seed(seed)

    def _running(self) -> list[Rollout]:
        return self._rows

    @torch.inference_mode()
    def _advance(self, version: int) -> tuple[list[Rollout], int]:
        self._preempt()
        logits = []
        prefill_tokens = 0
        if self._rows:
            logits.append(self._decoder.decode([rollout.tokens[-1] for rollout in self._rows]))
        if joining := self._take_waiting():
            pasts = [self._past_of(rollout) for rollout in joining]
            first_logits, prefill_tokens = self._decoder.join([rollout.context for rollout in joining], pasts)
            logits.append(first_logits)
            self._rows += joining
        if self._parked.tokens:
            self._parked.trim(self.kv_capacity_tokens - _padded_tokens(len(self._rows), self._longest()))
        if logits:
            self._draw(torch.cat(logits), version)
        return self._rows, prefill_tokens

    def _past_of(self, rollout: Rollout) -> list[Tensor] | None:
        self._prefix_tag(rollout)
        return self._parked.take(rollout) if rollout.is_turn else None

    def _draw(self, logits: Tensor, version: int) -> None:
        rows_at: dict[tuple[float, float, int | None], list[int]] = {}
        for row, rollout in enumerate(self._rows):
            rows_at.setdefault((self._temperature(rollout), rollout.top_p, rollout.top_k), []).append(row)
        for (temperature, top_p, top_k), rows in rows_at.items():
            allowed = likeliest(logits if len(rows_at) == 1 else logits[rows], temperature, top_p, top_k)
            drawn = draw_tokens(allowed, temperature, self._generator)
            for row, token, logprob in zip(rows, *drawn, strict=True):
                self._rows[row].append(token, logprob, version)

    def _fits(self, rows: int, longest: int) -> bool:
        """Whether the rows fit in the cache, padded to the longest. A single row always runs, so that work finishes."""
        return rows <= 1 or _padded_tokens(rows, longest) <= self.kv_capacity_tokens

    def _longest(self) -> int:
        return max((rollout.context_tokens for rollout in self._rows), default=0)

    def _preempt(self) -> None:
        while not self._fits(len(self._rows), self._longest()):
            cheapest = min(range(len(self._rows)), key=lambda row: self._rows[row].context_tokens)
            self._waiting.appendleft(self._unseat(cheapest))

    def _take_waiting(self) -> list[Rollout]:
        joining: list[Rollout] = []
        longest = self._longest() if self._waiting else 0
        tokens = 0
        while self._waiting and len(self._rows) + len(joining) < self.concurrency:
            rows = len(self._rows) + len(joining)
            longest = max(longest, self._waiting[0].context_tokens)
            tokens += self._waiting[0].context_tokens
            if not self._fits(rows + 1, longest) or (joining and tokens > JOIN_TOKENS):
                break
            joining.append(self._waiting.popleft())
        return joining

    @torch.inference_mode()
    def _unseat(self, row: int) -> Rollout:
        rollout = self._rows[row]
        self._rows[row] = self._rows[-1]
        self._rows.pop()
        self._decoder.remove(row)
        return rollout

    def _retire(self) -> list[Rollout]:
        finished = [row for row, rollout in enumerate(self._rows) if self._is_finished(rollout)]
        for row in finished:
            if self._rows[row].is_turn and (states := self._decoder.states_of(row)):
                self._parked.put(self._rows[row], states)
        return [self._unseat(row) for row in reversed(finished)]

    def _evict(self) -> list[Rollout]:
        return [self._unseat(row) for row in reversed(range(len(self._rows)))]

    def _load(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        self._decoder.forget_prefixes()
        cpu_linear.unpack(self._model)
        missing = dict(self._model.named_parameters())
        buffers = dict(self._model.named_buffers())
        for name, weight in weights:
            target = missing.pop(name, buffers.get(name))
            if target is None:
                raise ValueError(f"the update has a weight that the model lacks, or has it twice: {name}")
            target.copy_(weight)
        if missing:
            raise ValueError(f"the update lacks {len(missing)} weights, such as {next(iter(missing))}")
        cpu_linear.pack(self._model)

    def _sleep(self) -> None:
        self._decoder = decoder_for(self._model)
        self._parked = ParkedPrefixes()
        cpu_linear.unpack(self._model)
        for weight in self._model.parameters():
            weight.data = weight.new_empty(0)
        gc.collect()  # the cache and its layers refer to each other
        torch.cuda.empty_cache()

    def _wake(self) -> None:
        for name, weight in self._model.named_parameters():
            weight.data = weight.new_empty(self._shapes[name])

    def _kv_budget_bytes(self) -> int:
        if self._device.type != "cuda":
            return int(self.config.cpu_kv_cache_gb * 2**30)
        free, total = torch.cuda.mem_get_info(self._device)
        return max(0, int(free - (1 - self.config.gpu_memory_share) * total))

    def _kv_bytes_per_token(self) -> int:
        config = self._model.config.get_text_config(decoder=True)
        heads = getattr(config, "num_attention_heads", 1)
        kv_heads = getattr(config, "num_key_value_heads", None) or heads
        head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
        return int(2 * config.num_hidden_layers * kv_heads * head_dim * self._model.dtype.itemsize)


def _loaded(config: EngineConfig) -> Any:
    model: Any = AutoModelForCausalLM.from_pretrained(
        config.model, dtype=config.dtype, use_safetensors=True, **config.overrides
    )
    model = model.to(config.device).eval().requires_grad_(False)
    cpu_attention.use_where_faster(model)
    cpu_linear.pack(model)
    return model


def _padded_tokens(rows: int, longest: int) -> int:
    return (rows + SPARE_ROWS) * (longest + SPARE_COLUMNS)
