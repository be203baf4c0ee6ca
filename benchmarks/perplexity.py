"""What the learning rate does to a pretrained model: `python -m benchmarks.perplexity FOLDER TEXT [SEED]`.

distilgpt2 learns to use the word "the" in four tokens, which takes it under a minute. `autopilot` trains it for three
minutes, and so do a warm start from that run and the fixed rate that learns soonest. Each model's perplexity is then
measured on TEXT, a file of plain prose. Finished runs in FOLDER are kept and reused.
"""

import json
import math
import sys
from itertools import product
from pathlib import Path
from typing import Annotated, Any

from transformers import AutoModelForCausalLM, AutoTokenizer
from typer import Argument

from benchmarks.command_line import run_command
from benchmarks.runs import JOBS, run_once
from benchmarks.tables import print_table
from trimtab.proving.perplexity import perplexity
from trimtab.tuning.tune import Options, tune

JOB = JOBS / "one-word.toml"
MODEL = "distilbert/distilgpt2"
FIXED_RATES = (3e-6, 1e-5, 3e-5, 1e-4)
SWEEP = {"train.target_reward": 0.95, "train.target_window_groups": 32, "train.max_time_s": 75}
OPENINGS = ("Yesterday,", "After lunch,", "Last winter,", "At first", "On Monday", "In the end")
PEOPLE = (
    "the teacher",
    "my neighbour",
    "a young doctor",
    "the old farmer",
    "her brother",
    "the committee",
    "a student",
)
VERBS = ("said that", "walked to", "wanted to", "looked at", "asked for", "thought about", "came back from")


def perplexity_of(model: str, text: str) -> float:
    return perplexity(AutoModelForCausalLM.from_pretrained(model).eval(), AutoTokenizer.from_pretrained(MODEL), text)


def main(folder: Path, text_file: Path, seed: Annotated[int, Argument()] = 0) -> None:
    text = text_file.read_text()
    folder = folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    prompts = [" ".join(words) for words in product(OPENINGS, PEOPLE, VERBS)]
    data = folder / "train.jsonl"
    data.write_text("".join(json.dumps({"prompt": each}) + "\n" for each in prompts))
    rows: list[list[Any]] = [["Untrained", "", "", "", f"{perplexity_of(MODEL, text):.1f}"]]

    def train(name: str, policy: str, keys: dict[str, Any]) -> float:
        """Return the seconds that the run took, or infinity if it missed its target."""
        run = run_once(JOB, folder / name, {"data.path": str(data), "train.seed": seed} | keys, policy=policy)
        reward = run.summary["reward_last"]
        highest_rate = max(step.learning_rate for step in run.steps)
        figures = [f"{run.seconds:.0f}", f"{highest_rate:.1e}", f"{reward:.3f}"]
        rows.append([name, *figures, f"{perplexity_of(run.summary['model'], text):.1f}"])
        print(*rows[-1], file=sys.stderr)
        return run.seconds if reward >= SWEEP["train.target_reward"] else math.inf

    train("autopilot", "autopilot", {})
    tune([folder / "autopilot"], folder / "tuned.toml", Options(trials=0))
    train("warm-start", str(folder / "tuned.toml"), {})
    seconds = {rate: train(f"sweep-{rate:g}", "static", SWEEP | {"train.learning_rate": rate}) for rate in FIXED_RATES}
    best = min(FIXED_RATES, key=seconds.__getitem__)
    train(f"fixed-{best:g}", "static", {"train.learning_rate": best})
    print_table(["run", "seconds", "highest rate", "last reward", "perplexity"], rows)


if __name__ == "__main__":
    run_command(__doc__, main)
