"""A TRL script as docs/steering.md shows it: `python trl_script.py STEPS`. It goes on from its last checkpoint."""

import json
import sys
from pathlib import Path

from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from trimtab.integrations.trl import TrimtabCallback


def reward(completions, **kwargs):
    return [sum(map(str.isdigit, text)) / max(len(text), 1) for text in completions]


def train(steps):
    config = GRPOConfig(
        "trl-output",
        use_cpu=True,
        bf16=False,
        report_to="none",
        disable_tqdm=True,
        learning_rate=1e-3,
        lr_scheduler_type="constant",
        num_generations=4,
        max_completion_length=8,
        per_device_train_batch_size=8,
        steps_per_generation=1,
        gradient_accumulation_steps=2,
        max_steps=steps,
    )
    data = Dataset.from_list([json.loads(line) for line in Path("train.jsonl").read_text().splitlines()])
    callback = TrimtabCallback("autopilot", run_folder="trl-run")
    trainer = GRPOTrainer("model", reward, args=config, train_dataset=data, callbacks=[callback])
    trainer.train(resume_from_checkpoint=Path("trl-run").exists())


if __name__ == "__main__":
    train(int(sys.argv[1]))
