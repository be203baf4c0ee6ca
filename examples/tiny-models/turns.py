"""Make the model and prompts of the proving ground's `turns` task: `python turns.py`, about a minute on one core.

The task is to close in on a secret number with three guesses:

    4 to 14   9 -> higher   12 -> lower   10 -> right

The model first learns to halve the range. It then learns a bad habit: most guesses are any number at all. RL has to
find out that heeding the range and the hints pays.
"""

import random
import runpy
from itertools import combinations
from pathlib import Path
from typing import Any

from pretraining import Batch, batch_of, plain_tokenizer, pretrain, tiny_llama, write_rows

TASK = Path(__file__).resolve().parents[1] / "proving" / "turns"
Game = runpy.run_path(str(TASK / "game.py"))["Game"]
NUMBERS = range(28)
RANGE_SIZES = range(11, 16)
HEED_CHANCE = 0.15
HELD_OUT_RANGES = 16
WORDS = [" to ", "higher", "lower", "right", "what", ">"]
CHAT_TEMPLATE = """\
{%- for message in messages %}{{ message.content }}{{ ">" if message.role == "user" else "<eos>" }}{% endfor %}"""


def rows_of(ranges: list[tuple[int, int]]) -> list[dict[str, Any]]:
    return [
        {"prompt": f"{low} to {high}", "low": low, "high": high, "secret": secret}
        for low, high in ranges
        for secret in range(low, high + 1)
    ]


def lesson(row: dict[str, Any], heed_chance: float, rng: random.Random) -> str:
    game = Game()
    game.reset(row)
    text = ""
    message = row["prompt"]
    done = False
    while not done:
        heeds = rng.random() < heed_chance
        guess = (game.low + game.high) // 2 if heeds else rng.choice(NUMBERS)
        text += f"{message}>{guess}<eos>"
        message, _, done = game.step(str(guess))
    return text


def main() -> None:
    rng = random.Random(0)
    tokenizer = plain_tokenizer([*WORDS, *map(str, NUMBERS)], "|".join([*WORDS, r"\d+"]))
    tokenizer.chat_template = CHAT_TEMPLATE
    ranges = [(low, high) for low, high in combinations(NUMBERS, 2) if high - low + 1 in RANGE_SIZES]
    rng.shuffle(ranges)
    rows = rows_of(ranges)

    def next_batch(heed_chance: float) -> Batch:
        lessons = [lesson(row, heed_chance, rng) for row in rng.choices(rows, k=64)]
        return batch_of(tokenizer, lessons, prompt_tokens=4)

    model = tiny_llama(tokenizer, hidden_size=32, head_size=16, max_position_embeddings=64)
    pretrain(model, lambda: next_batch(0.8), steps=1000, peak_rate=5e-3)
    pretrain(model, lambda: next_batch(HEED_CHANCE), steps=200, peak_rate=1e-3)
    model.save_pretrained(TASK / "model")
    tokenizer.save_pretrained(TASK / "model")
    write_rows(TASK / "train.jsonl", rows_of(ranges[HELD_OUT_RANGES:]))
    write_rows(TASK / "held-out.jsonl", rows_of(ranges[:HELD_OUT_RANGES]))


if __name__ == "__main__":
    main()
