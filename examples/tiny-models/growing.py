"""Make the model and prompts of the proving ground's `growing` task: `python growing.py`, about a minute on one core.

The task is to walk round the alphabet with a given stride, for as long as possible. Every right step earns reward:

    3t   ->   wzcfilorux...

The model first learns to walk. It then learns from a teacher that sometimes slips, and that tires: the further it has
gone, the likelier it is to stop. RL has to find out that going on pays, so reward and length grow together.
The model is a GPT-2, whose position embeddings tell it how far it has gone.
"""

import random
import string
from pathlib import Path

import torch
from pretraining import IGNORED_LABEL, Batch, plain_tokenizer, pretrain, write_rows
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

TASK = Path(__file__).resolve().parents[1] / "proving" / "growing"
ALPHABET = string.ascii_lowercase
STRIDES = "1234"
LONGEST_WALK = 240
SLIP_CHANCE = 0.5
HABITS = {stride: random.Random(stride).choices(range(5, len(ALPHABET)), k=len(ALPHABET)) for stride in STRIDES}
"""The wrong move that the teacher makes when it slips, for each stride and letter."""
TIRED_AFTER = 90
"""After `n` steps, the teacher's odds of stopping are `(n / TIRED_AFTER) ** 3`."""
HELD_OUT_ROWS = 24


def make_walk(length: int, rng: random.Random) -> str:
    stride = rng.choice(STRIDES)
    places = [rng.randrange(len(ALPHABET))]
    for _ in range(length):
        habit = HABITS[stride][places[-1]]
        move = habit if rng.random() < SLIP_CHANCE else int(stride)
        places.append((places[-1] + move) % len(ALPHABET))
    return stride + "".join(ALPHABET[place] for place in places)


def make_batch(tokenizer: PreTrainedTokenizerFast, walks: list[str], tires: bool) -> Batch:
    """Only the labels stop. The walks go on, so the model also learns the places that the teacher never reaches."""
    input_ids = tokenizer(walks, return_tensors="pt").input_ids
    labels = input_ids.clone()
    if tires:
        odds = (torch.arange(labels.shape[1]) / TIRED_AFTER) ** 3
        labels[torch.rand(labels.shape) < odds / (1 + odds)] = tokenizer.eos_token_id
    labels[:, :2] = IGNORED_LABEL
    return {"input_ids": input_ids, "labels": labels}


def main() -> None:
    torch.manual_seed(0)
    rng = random.Random(0)
    tokenizer = plain_tokenizer([*ALPHABET, *STRIDES], ".")
    config = GPT2Config(
        vocab_size=len(tokenizer),
        n_positions=256,
        n_embd=16,
        n_inner=96,
        n_layer=1,
        n_head=1,
        activation_function="relu",
        resid_pdrop=0.0,
        embd_pdrop=0.0,
        attn_pdrop=0.0,
        tie_word_embeddings=False,
        pad_token_id=tokenizer.pad_token_id,
        eos_token_id=tokenizer.eos_token_id,
        bos_token_id=None,
    )

    def next_batch(walks: int, length: int, tires: bool) -> Batch:
        return make_batch(tokenizer, [make_walk(length, rng) for _ in range(walks)], tires)

    model = GPT2LMHeadModel(config)
    pretrain(model, lambda: next_batch(64, 12, tires=False), steps=1200, peak_rate=1e-2)
    pretrain(model, lambda: next_batch(8, LONGEST_WALK, tires=False), steps=300, peak_rate=1e-2)
    pretrain(model, lambda: next_batch(8, LONGEST_WALK, tires=True), steps=800, peak_rate=5e-3)
    model.save_pretrained(TASK / "model")
    tokenizer.save_pretrained(TASK / "model")

    rows = [{"prompt": stride + letter} for stride in STRIDES for letter in ALPHABET]
    rng.shuffle(rows)
    write_rows(TASK / "train.jsonl", rows[HELD_OUT_ROWS:])
    write_rows(TASK / "held-out.jsonl", rows[:HELD_OUT_ROWS])


if __name__ == "__main__":
    main()
