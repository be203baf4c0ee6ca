"""Two ways to run a `transformers` model over a changing set of sequences. A sequence is identified by its row."""

import inspect
from itertools import groupby
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from sampler.internals import is_stateful
from sampler.kv_cache import RollingCache

PREFILL_BATCH_TOKENS = 4096

Context = tuple[int, ...]
States = list[Tensor]
"""The keys and values of each layer in turn, each of shape [heads, tokens, dim]."""


class Decoder(Protocol):
    def join(self, contexts: list[list[int]], pasts: list[States | None]) -> tuple[Tensor, int]:
        """Add a row for each context. Returns their next-token logits, and the number of tokens computed.

        A context's past, if it has one, is what `states_of` gave for its first tokens.
        """

    def states_of(self, row: int) -> States | None:
        """Return a copy of a row's states, if a longer context can be joined from them."""

    def decode(self, tokens: list[int]) -> Tensor:
        """Feed each row one token. Returns the next-token logits."""

    def remove(self, row: int) -> None:
        """Drop a row. The last row takes its place."""

    def forget_prefixes(self) -> None:
        """Drop cached prefixes after the weights change, so that no new row uses one."""


def decoder_for(model: PreTrainedModel) -> Decoder:
    layers = DynamicCache(config=model.config).layers
    only_attention = all(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in layers)
    can_be_padded = {"position_ids", "logits_to_keep"} <= inspect.signature(model.forward).parameters.keys()
    if only_attention and can_be_padded and not is_stateful(model):
        return BatchedDecoder(model)
    return SerialDecoder(model)


def _cache_argument(model: PreTrainedModel) -> str:
    """The name of the model's cache argument, which differs between model families and `transformers` releases."""
    parameters = inspect.signature(model.forward).parameters
    for name in ("cache", "past_key_values", "cache_params", "state"):
        if name in parameters:
            return name
    raise ValueError(f"{type(model).__name__} takes no cache, so it can't generate token by token")


class BatchedDecoder:
    """Decodes all rows in one forward pass. Adjacent rows with the same context, as in a group, share one prefill."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model
        self._device = model.device
        self._cache_argument = _cache_argument(model)
        self._cache = RollingCache()
        self._prefixes: dict[Context, tuple[States, Tensor]] = {}

    def join(self, contexts: list[list[int]], pasts: list[States | None]) -> tuple[Tensor, int]:
        runs = [(context, len(list(same))) for context, same in groupby(map(tuple, contexts))]
        new = [context for context in dict(runs) if context not in self._prefixes]
        known = {tuple(context): past for context, past in zip(contexts, pasts, strict=True) if past}
        lacking = {context: len(context) - (known[context][0].shape[1] if context in known else 0) for context in new}
        for alike in ([each for each in new if each not in known], [each for each in new if each in known]):
            rows = max(1, PREFILL_BATCH_TOKENS // max(map(lacking.__getitem__, alike), default=1))
            for start in range(0, len(alike), rows):
                some = alike[start : start + rows]
                self._prefill(some, max(lacking[each] for each in some), known)
        longest = max((context for context, _ in runs), key=len)
        self._cache.reserve(self._prefixes[longest][0], len(contexts))
        logits = []
        for context, copies in runs:
            states, last_logits = self._prefixes[context]
            self._cache.add(states, copies)
            logits.append(last_logits.expand(copies, -1))
        # Keep the newest prefix, as the rest of its group may still be waiting for seats. A past may be of old weights.
        newest = runs[-1][0]
        self._prefixes = {} if newest in known else {newest: self._prefixes[newest]}
        return torch.cat(logits), sum(lacking.values())

    def states_of(self, row: int) -> States:
        return self._cache.copy_of(row)

    def decode(self, tokens: list[int]) -> Tensor:
        cache = self._cache.begin_step()
        lengths = torch.tensor(self._cache.lengths, device=self._device)[:, None]
        width = self._cache.step_width
        mask = torch.arange(width + 1, device=self._device) >= width - lengths
        logits = self._forward(torch.tensor(tokens, device=self._device)[:, None], mask, lengths, cache)
        self._cache.end_step()
        return logits

    def remove(self, row: int) -> None:
        self._cache.remove(row)

    def take_back(self, rows: list[int]) -> None:
        """Undo the last `decode` for these rows."""
        self._cache.take_back(rows)

    def forget_prefixes(self) -> None:
        self._prefixes = {}

    def _prefill(self, contexts: list[Context], fresh: int, pasts: dict[Context, States]) -> None:
        """Compute the last `fresh` tokens of every context, and take the rest from its past.

        Some rows thus repeat a few tokens. That leaves no gap inside a row, which would upset a sliding window.
        """
        width = max(map(len, contexts))
        tokens = torch.tensor([(0,) * (width - len(context)) + context for context in contexts], device=self._device)
        lengths = torch.tensor([len(context) for context in contexts], device=self._device)[:, None]
        positions = torch.arange(width, device=self._device) - (width - lengths)
        cache: Any = DynamicCache()
        if fresh < width:
            stacked = _left_padded([pasts[each] for each in contexts], [len(each) - fresh for each in contexts])
            for layer, (keys, values) in enumerate(zip(stacked[::2], stacked[1::2], strict=True)):
                cache.update(keys, values, layer)
        logits = self._forward(tokens[:, -fresh:], positions >= 0, positions.clamp(min=0)[:, -fresh:], cache)
        states = [state for layer in cache.layers for state in (layer.keys, layer.values)]
        for row, context in enumerate(contexts):
            self._prefixes[context] = [state[row, :, -len(context) :] for state in states], logits[row]

    def _forward(self, tokens: Tensor, mask: Tensor, positions: Tensor, cache: Any) -> Tensor:
        logits: Tensor = self._model(
            input_ids=tokens,
            attention_mask=mask,
            position_ids=positions,
            use_cache=True,
            logits_to_keep=1,
            **{self._cache_argument: cache},
        ).logits
        return logits[:, -1]


def _left_padded(pasts: list[States], lengths: list[int]) -> list[Tensor]:
    """Stack the first `lengths` tokens of each past, aligned at their last."""
    stacked = [state.new_zeros(len(pasts), state.shape[0], max(lengths), state.shape[2]) for state in pasts[0]]
    for row, (past, length) in enumerate(zip(pasts, lengths, strict=True)):
        if length > 0:
            for buffer, state in zip(stacked, past, strict=True):
                buffer[row, :, -length:] = state[:, :length]
    return stacked


class SerialDecoder:
    """Decodes one row at a time with the model's own cache. It is slow, but works for recurrent and hybrid models."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model
        self._cache_argument = _cache_argument(model)
        self._caches: list[Any] = []

    def join(self, contexts: list[list[int]], pasts: list[States | None]) -> tuple[Tensor, int]:
        first = len(self._caches)
        self._caches += [None] * len(contexts)
        logits = [self._forward(row, context) for row, context in enumerate(contexts, first)]
        return torch.stack(logits), sum(map(len, contexts))

    def states_of(self, row: int) -> None:
        """Return nothing, because a recurrent layer's cache can't take several more tokens at once."""

    def decode(self, tokens: list[int]) -> Tensor:
        return torch.stack([self._forward(row, [token]) for row, token in enumerate(tokens)])

    def remove(self, row: int) -> None:
        self._caches[row] = self._caches[-1]
        self._caches.pop()

    def forget_prefixes(self) -> None:
        """Do nothing, because rows share no prefixes here."""

    def _forward(self, row: int, tokens: list[int]) -> Tensor:
        output = self._model(
            input_ids=torch.tensor([tokens], device=self._model.device),
            use_cache=True,
            **{self._cache_argument: self._caches[row]},
        )
        self._caches[row] = output[self._cache_argument]
        logits: Tensor = output.logits[0, -1]
        return logits
