"""Make the prompts of the proving ground's `distilgpt2` and `smollm` tasks: `python noun_prompts.py`.

    distilgpt2   " lamp door cow lamp"   ->   " door cow lamp"
    smollm       "one lamp or two"       ->   " lamps."

Every noun is one token for both models, and so is its plural. No held-out noun is in a training prompt.
"""

import random
from pathlib import Path

from pretraining import write_rows

PROVING = Path(__file__).resolve().parents[1] / "proving"
NOUN_LIST = """
apple arm bag ball bank bed bee bell bird boat bone book bottle bowl boy brick bridge button cake camera candle car card
cat chain chair chicken clock cloud coin cow cup doctor dog doll door drum duck ear egg engine eye farm farmer field
finger flag flower forest friend game garden gate gift girl goat hand hat hill hole horse house island key king lake
lamp leg letter lion map mirror monkey mountain nail needle nest onion page pen picture pig pipe planet plant plate
pocket pot rabbit rat ring river road rock room root rope school seat seed sheet ship shirt shoe snake song star stick
stone street table teacher ticket tool tower town toy train tree truck village wall wave wheel window wing wire worm
"""
HELD_OUT_NOUNS = 32
TRAINING_CYCLES = 400
HELD_OUT_CYCLES = 64


def cycle_row(nouns: list[str], rng: random.Random) -> dict[str, str]:
    """The prompt goes once round three nouns, and one or two further. With two, the model sometimes sees the cycle."""
    words = rng.sample(nouns, 3) * 3
    shown = rng.choice([4, 5])
    return {"prompt": " " + " ".join(words[:shown]), "answer": " ".join(words[shown : shown + 3])}


def plural_row(noun: str) -> dict[str, str]:
    return {"prompt": f"one {noun} or two", "answer": f"{noun}s"}


def main() -> None:
    rng = random.Random(0)
    nouns = NOUN_LIST.split()
    rng.shuffle(nouns)
    held_out = nouns[:HELD_OUT_NOUNS]
    training = nouns[HELD_OUT_NOUNS:]
    training_cycles = [cycle_row(training, rng) for _ in range(TRAINING_CYCLES)]
    held_out_cycles = [cycle_row(held_out, rng) for _ in range(HELD_OUT_CYCLES)]
    write_rows(PROVING / "distilgpt2" / "train.jsonl", training_cycles)
    write_rows(PROVING / "distilgpt2" / "held-out.jsonl", held_out_cycles)
    write_rows(PROVING / "smollm" / "train.jsonl", map(plural_row, training))
    write_rows(PROVING / "smollm" / "held-out.jsonl", map(plural_row, held_out))


if __name__ == "__main__":
    main()
