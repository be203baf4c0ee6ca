"""Make the model and prompts of the proving ground's `sparse` task: `python sparse.py`, under a minute on one core.

The task is to sort four different letters:

    kcpa=   ->   ackp

The teacher only shuffles them, so it is right one time in 24. RL has to teach the model the alphabet's order.
"""

import random
import string
from itertools import combinations
from pathlib import Path

from pretraining import Batch, batch_of, plain_tokenizer, pretrain, tiny_llama, write_rows

TASK = Path(__file__).resolve().parents[1] / "proving" / "sparse"
ALPHABET = string.ascii_lowercase[:16]
LETTERS = 4
HELD_OUT_ROWS = 512


def main() -> None:
    rng = random.Random(0)
    tokenizer = plain_tokenizer([*ALPHABET, "="], ".")
    answers = ["".join(letters) for letters in combinations(ALPHABET, LETTERS)]

    def shuffled(letters: str) -> str:
        return "".join(rng.sample(letters, LETTERS))

    def next_batch() -> Batch:
        texts = [f"{shuffled(answer)}={shuffled(answer)}<eos>" for answer in rng.choices(answers, k=64)]
        return batch_of(tokenizer, texts, LETTERS + 1)

    model = tiny_llama(tokenizer, hidden_size=48, layers=1, head_size=24, max_position_embeddings=16)
    pretrain(model, next_batch, steps=800, peak_rate=1e-2)
    model.save_pretrained(TASK / "model")
    tokenizer.save_pretrained(TASK / "model")

    rows = [{"prompt": f"{shuffled(answer)}=", "answer": answer} for answer in answers]
    rng.shuffle(rows)
    write_rows(TASK / "train.jsonl", rows[HELD_OUT_ROWS:])
    write_rows(TASK / "held-out.jsonl", rows[:HELD_OUT_ROWS])


if __name__ == "__main__":
    main()
