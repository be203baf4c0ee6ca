"""A loop as docs/steering.md describes it, with made-up signals: `python steered_loop.py POLICY STEPS`.

It keeps its controller's state in `loop-POLICY.json`, goes on from there, and writes the run folder `loop-POLICY`.
"""

import json
import random
import sys
from pathlib import Path

from trimtab.control import Controller, DecodeReading

LEARNING_RATE = 1e-5


def signals(step, knobs, rate):
    jitter = random.Random(step).uniform
    groups = knobs.batch_groups
    train_s, sample_s = 1 + 0.1 * groups, 0.2 * groups
    step_kl = 1e-3 * (rate / LEARNING_RATE) ** 2 * jitter(0.9, 1.1)
    return {
        "step_s": max(train_s + 0.5, sample_s) * jitter(1, 1.05),
        "train_s": train_s,
        "sync_s": 0.5,
        "sample_s": sample_s,
        "fixed_s": None,
        "move_s": None,
        "noise_signal": jitter(0.8, 1.2),
        "noise_variance": 40 * jitter(0.8, 1.2),
        "step_kl": step_kl,
        "entropy": 0.5,
        "kl_floor": 0.0,
        "staleness": 1.0,
        "ess": 0.98,
        "kl_by_lag": {1: (400 * groups, step_kl)},
        "rewards": [min(0.2 + step / 200, 0.8) + jitter(-0.1, 0.1) for _ in range(groups)],
        "groups": groups,
        "schedule_scale": 1.0,
        "response_tokens": [[80, 90, 110, 120]] * groups,
        "prompt_tokens": 50,
        "decode": [DecodeReading(100, 400 * groups, 40_000 * groups, 50 * groups, sample_s)],
    }


def train(policy, steps):
    saved = Path(f"loop-{policy}.json")
    knobs = {"batch_groups": 16, "max_staleness": 2}
    options = {"group_size": 4, "learning_rate": LEARNING_RATE, "run_folder": f"loop-{policy}"}
    with Controller(policy, knobs=knobs, bounds={"batch_groups": (4, 64)}, **options) as controller:
        done = 0
        if saved.exists():
            checkpoint = json.loads(saved.read_text())
            controller.load_state_dict(checkpoint["controller"])
            done = checkpoint["step"]
        for step in range(done + 1, steps + 1):
            controller.step(**signals(step, controller.knobs, LEARNING_RATE * controller.learning_rate_scale))
        saved.write_text(json.dumps({"step": steps, "controller": controller.state_dict()}))


if __name__ == "__main__":
    train(sys.argv[1], int(sys.argv[2]))
