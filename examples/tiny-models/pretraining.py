"""Builds and pretrains the tiny models of the examples and of the proving ground."""

import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedModel, PreTrainedTokenizerFast

BATCH_SIZE = 32
IGNORED_LABEL = -100

Batch = dict[str, torch.Tensor]


def word_tokenizer(words: list[str], pattern: str, unknown: str) -> Tokenizer:
    """Each match of `pattern` is one token, whose id is its place in `words`."""
    vocabulary = {word: index for index, word in enumerate(words)}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token=unknown))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(pattern), "isolated")
    tokenizer.decoder = decoders.Fuse()
    return tokenizer


def plain_tokenizer(words: Iterable[str], pattern: str) -> PreTrainedTokenizerFast:
    """A tokenizer of these words, with `<pad>` and `<eos>` and no chat template."""
    tokenizer = word_tokenizer(["<pad>", "<eos>", *words], pattern, unknown="<pad>")
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>", eos_token="<eos>")


def tiny_llama(
    tokenizer: PreTrainedTokenizerFast, hidden_size: int, layers: int = 2, head_size: int = 32, **settings: Any
) -> LlamaForCausalLM:
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=hidden_size,
        intermediate_size=2 * hidden_size,
        num_hidden_layers=layers,
        num_attention_heads=hidden_size // head_size,
        pad_token_id=tokenizer.pad_token_id,
        eos_token_id=tokenizer.eos_token_id,
        bos_token_id=None,
        **settings,
    )
    return LlamaForCausalLM(config)


def batch_of(tokenizer: PreTrainedTokenizerFast, texts: list[str], prompt_tokens: int) -> Batch:
    """A batch whose loss covers all but the first `prompt_tokens` of each text."""
    input_ids = tokenizer(texts, padding=True, return_tensors="pt").input_ids
    labels = input_ids.masked_fill(input_ids == tokenizer.pad_token_id, IGNORED_LABEL)
    labels[:, :prompt_tokens] = IGNORED_LABEL
    return {"input_ids": input_ids, "labels": labels}


def pretrain(model: PreTrainedModel, next_batch: Callable[[], Batch], steps: int, peak_rate: float) -> None:
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, peak_rate, total_steps=steps, pct_start=0.1)
    for step in range(1, steps + 1):
        loss = model(**next_batch()).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if step % 100 == 0:
            print(f"step {step} of {steps}  loss {loss.item():.4f}", flush=True)


def write_rows(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
