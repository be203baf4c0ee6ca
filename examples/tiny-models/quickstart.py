"""Make the quickstart's model and prompts: `python quickstart.py`, a few minutes on one core.

The task is the last digit of a sum of eight digits. The model first learns to work it out, one addition at a time:

    3+5+1+9+2+6+5+3=   ->   3+5=8;8+1=9;9+9=8;8+2=0;0+6=6;6+5=1;1+3=4;#4

It then learns a bad habit: before any addition it may give up and guess, as in `3+5=8;#7`. RL has to find out
that finishing the work pays, so reward and response length grow together.
"""

import json
import random
from pathlib import Path

import torch
from pretraining import BATCH_SIZE, IGNORED_LABEL, Batch, pretrain, tiny_llama, word_tokenizer
from transformers import PreTrainedTokenizerFast

EXAMPLE = Path(__file__).resolve().parents[1] / "quickstart"
TOKENS = ["<pad>", "<eos>", *"0123456789+=;#"]
DIGITS = 8
GIVE_UP_CHANCE = 0.3


def problem(rng: random.Random) -> tuple[str, list[int]]:
    digits = [rng.randrange(10) for _ in range(DIGITS)]
    return "+".join(map(str, digits)) + "=", digits


def solution(digits: list[int], give_up_chance: float, rng: random.Random) -> str:
    text = ""
    total = digits[0]
    for digit in digits[1:]:
        if rng.random() < give_up_chance:
            return f"{text}#{rng.randrange(10)}"
        text += f"{total}+{digit}={(total + digit) % 10};"
        total = (total + digit) % 10
    return f"{text}#{total}"


def make_batch(give_up_chance: float, rng: random.Random) -> Batch:
    rows = []
    for _ in range(BATCH_SIZE):
        prompt, digits = problem(rng)
        tokens = [*prompt, *solution(digits, give_up_chance, rng), "<eos>"]
        rows.append(torch.tensor([TOKENS.index(token) for token in tokens]))
    input_ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    labels = input_ids.masked_fill(input_ids == TOKENS.index("<pad>"), IGNORED_LABEL)
    labels[:, : 2 * DIGITS] = IGNORED_LABEL
    return {"input_ids": input_ids, "labels": labels}


def main() -> None:
    rng = random.Random(0)
    characters = word_tokenizer(TOKENS, ".", unknown="<pad>")
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=characters, pad_token="<pad>", eos_token="<eos>")
    model = tiny_llama(tokenizer, hidden_size=128, max_position_embeddings=256)
    pretrain(model, lambda: make_batch(0.02, rng), steps=1500, peak_rate=2e-3)
    pretrain(model, lambda: make_batch(GIVE_UP_CHANCE, rng), steps=500, peak_rate=5e-4)
    model.save_pretrained(EXAMPLE / "model")
    tokenizer.save_pretrained(EXAMPLE / "model")
    with (EXAMPLE / "train.jsonl").open("w") as file:
        for prompt, digits in (problem(rng) for _ in range(2000)):
            file.write(json.dumps({"prompt": prompt, "answer": str(sum(digits) % 10)}) + "\n")


if __name__ == "__main__":
    main()
