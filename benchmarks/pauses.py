"""How long a checkpoint and a weight sync hold the trainer up: `python -m benchmarks.pauses FOLDER`.

SmolLM2-135M trains with a checkpoint after every other step. The sampler is kept ahead, so that whatever a step's
interval has beyond its computation is a pause. Each figure is the median of three steps.
"""

import shutil
import tempfile
from pathlib import Path
from statistics import median

from benchmarks.command_line import run_command
from benchmarks.runs import EXAMPLES, JOBS, run_once
from benchmarks.tables import print_table

KEYS = {
    "train.steps": 8,
    "train.checkpoint_every_steps": 2,
    "train.keep_checkpoints": 1,
    "start.batch_groups": 3,
    "rollout.max_tokens": 6,
    "cluster.weight_sync": "broadcast",
    "reward.function": f"{JOBS}/rewards.py:varied",
}
WARM_UP_STEPS = 2


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    out = Path(tempfile.mkdtemp(dir=folder)) / "run"
    steps = run_once(EXAMPLES / "short-answers/job.toml", out, KEYS, policy="static").steps[WARM_UP_STEPS:]
    shutil.rmtree(out / "checkpoints", ignore_errors=True)
    rows = []
    for name, parity in (("an ordinary step", 0), ("a step after a checkpoint", 1)):
        chosen = [step for step in steps if step.step % 2 == parity]
        pause_s = median(step.interval_s - step.train_s for step in chosen)
        token_ms = median(1e3 * step.train_s / step.computed_tokens for step in chosen)
        rows.append([name, pause_s, token_ms])
    print_table(["", "pause before it, s", "ms a token"], rows)
    print(f"A sampler pauses for {median(step.load_s for step in steps if step.load_s):.3f} s to load weights.")


if __name__ == "__main__":
    run_command(__doc__, main)
