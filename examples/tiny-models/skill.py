"""Make the model and prompts of the proving ground's `skill` task: `python skill.py`, under a minute on one core.

The task is to translate three words of a made-up language, each into one capital letter:

    bakdolfim=   ->   QCH

Each word has several plausible letters, of which one is right. The teacher picks any of them, so the model learns the
form of an answer and nothing of which letter is right. RL has to teach it the dictionary. The words follow Zipf's law,
so the common ones are learnt in tens of steps and the rare ones in hundreds.
"""

import random
import string
from itertools import product
from pathlib import Path

from pretraining import Batch, batch_of, plain_tokenizer, pretrain, tiny_llama, write_rows

TASK = Path(__file__).resolve().parents[1] / "proving" / "skill"
WORDS = 320
SENTENCE_WORDS = 3
PLAUSIBLE_LETTERS = 7
ZIPF_EXPONENT = 0.75
TRAINING_ROWS = 2500
HELD_OUT_ROWS = 384


def main() -> None:
    rng = random.Random(0)
    words = rng.sample(["".join(letters) for letters in product("bdfgklmnprst", "aeiou", "klmnrs")], WORDS)
    plausible = {word: rng.sample(string.ascii_uppercase, PLAUSIBLE_LETTERS) for word in words}
    tokenizer = plain_tokenizer([*words, *string.ascii_uppercase, "="], "[a-z]{3}|.")

    def lesson(known: int) -> str:
        sentence = rng.choices(words[:known], k=SENTENCE_WORDS)
        return "".join([*sentence, "=", *(rng.choice(plausible[word]) for word in sentence), "<eos>"])

    def next_batch(known: int) -> Batch:
        return batch_of(tokenizer, [lesson(known) for _ in range(64)], SENTENCE_WORDS + 1)

    model = tiny_llama(tokenizer, hidden_size=48, layers=1, head_size=24, max_position_embeddings=16)
    pretrain(model, lambda: next_batch(4), steps=300, peak_rate=3e-3)  # with few words, it finds where to look
    pretrain(model, lambda: next_batch(WORDS), steps=2400, peak_rate=5e-3)
    model.save_pretrained(TASK / "model")
    tokenizer.save_pretrained(TASK / "model")

    frequencies = [rank**-ZIPF_EXPONENT for rank in range(1, WORDS + 1)]
    answers: dict[str, str] = {}
    while len(answers) < TRAINING_ROWS + HELD_OUT_ROWS:
        sentence = rng.choices(words, frequencies, k=SENTENCE_WORDS)
        answers["".join(sentence) + "="] = "".join(plausible[word][0] for word in sentence)
    rows = [{"prompt": prompt, "answer": answer} for prompt, answer in answers.items()]
    rng.shuffle(rows)
    write_rows(TASK / "train.jsonl", rows[HELD_OUT_ROWS:])
    write_rows(TASK / "held-out.jsonl", rows[:HELD_OUT_ROWS])


if __name__ == "__main__":
    main()
