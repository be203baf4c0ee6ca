"""How long a checkpoint and a weight sync hold the trainer up: `python -m benchmarks.pauses FOLDER [CHECKOUT]...`.

Each checkout, by default this one, trains SmolLM2-135M with a checkpoint after every other step. The sampler is kept
ahead, so that whatever a step's interval has beyond its computation is a pause.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from statistics import median

from benchmarks.tables import print_table
from trimtab.records.run_folder import read_records

ROOT = Path(__file__).parent.parent
KEYS = ("train.steps=8", "train.checkpoint_every_steps=2", "train.keep_checkpoints=1", "start.batch_groups=3")
KEYS += (
    "rollout.max_tokens=6",
    "cluster.weight_sync=broadcast",
    f"reward.function={ROOT}/benchmarks/jobs/rewards.py:varied",
)


def pauses(checkout: Path, out: Path) -> list[object]:
    options = ["examples/short-answers/job.toml", "--policy=static", f"--out={out}", *(f"--set={key}" for key in KEYS)]
    command, own_code = [sys.executable, "-m", "trimtab", "run", *options], os.environ | {"PYTHONPATH": str(checkout)}
    subprocess.run(command, cwd=checkout, env=own_code, check=True, capture_output=True)
    steps = read_records(out / "steps.jsonl")[2:]
    shutil.rmtree(out / "checkpoints")
    figures = []
    for after_a_checkpoint in (False, True):
        own = [step for step in steps if step["step"] % 2 == after_a_checkpoint]
        figures += [median(step["interval_s"] - step["train_s"] for step in own)]
        figures += [median(1e3 * step["train_s"] / step["computed_tokens"] for step in own)]
    return [checkout.name, *figures, median(step["load_s"] for step in steps if step["load_s"])]


if __name__ == "__main__":
    checkouts = [Path(each).resolve() for each in sys.argv[2:]] or [ROOT]
    rows = [pauses(each, Path(sys.argv[1]).resolve() / each.name) for each in checkouts]
    header = ["pause, s", "ms a token", "pause after a checkpoint", "ms a token", "a sampler's pause"]
    print_table(["checkout", *header], rows)
