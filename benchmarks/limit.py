"""A whole run against what its parts allow: `python -m benchmarks.limit FOLDER GSM8K_TRAIN_JSONL`.

The bare engine and the bare trainer are each timed alone, on one core. With one slot for each, a run can be no faster
than the slower of the two. Run nothing else on the machine meanwhile.
"""

import os
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

import torch

import trimtab
from benchmarks.tables import print_table
from controller.policy import Policy
from sampler.torch_engine import TorchEngine
from trainer.batch import Batch, Group
from trainer.rank import TrainerRank
from trimtab.inputs.settings import as_toml
from trimtab.job import load_job
from trimtab.live.groups import Groups
from trimtab.live.launch import checked_job
from trimtab.live.messages import Finished
from trimtab.live.model_files import local_weights
from trimtab.live.preflight import Checked
from trimtab.live.prompt_order import Position, PromptOrder
from trimtab.live.worker_configs import engine_config, trainer_config
from trimtab.policies import load_policy
from trimtab.run_folder import read_run

JOB = Path(__file__).parent / "jobs/gsm8k.toml"
STEPS = 5


def bare_engine(checked: Checked, weights: str) -> tuple[float, list[Group]]:
    """Its response tokens a second while its seats are full, and the groups that it made."""
    job, engine = checked.job, TorchEngine(engine_config(checked, weights, 0))
    engine.concurrency, count = job.start.concurrency, STEPS * job.start.batch_groups
    groups = Groups(PromptOrder(checked.train, 0, False, Position()), job.rollout.group_size, job.rollout.max_tokens)
    for rollout in (rollout for group in range(2 * count) for rollout in groups.place(group, 0)):
        engine.submit(rollout)
    made, tokens, started = [], 0, time.perf_counter()
    while len(made) < count:
        tokens += (step := engine.step()).running
        for group in filter(None, (groups.finish(Finished.of(each, "")) for each in step.finished)):
            group.score(list(range(job.rollout.group_size)), 0.0)
            made.append(group.samples)
    return tokens / (time.perf_counter() - started), made


def bare_trainer(checked: Checked, weights: str, groups: list[Group]) -> tuple[float, float]:
    """Its response tokens a second with no noise measurement, and the share of a step that one adds."""
    rank, size = TrainerRank(trainer_config(checked.job, weights)), checked.job.start.batch_groups

    def step_s(batch: Batch) -> float:
        started = time.perf_counter()
        rank.step(batch)
        return time.perf_counter() - started

    with tempfile.TemporaryDirectory() as scratch:
        rank.join(f"{scratch}/rendezvous", 0, 1)
        first, *batches = (Batch(groups[start : start + size], 0, 1e-6) for start in range(0, len(groups), size))
        step_s(first)
        pairs = [(step_s(replace(batch, measure_noise=False)), step_s(batch)) for batch in batches]
        rank.leave()
    tokens = sum(len(sample.logprobs) for group in groups[size:] for sample in group)
    return tokens / sum(plain for plain, _ in pairs), median(1 - plain / measuring for plain, measuring in pairs)


def whole_run(folder: Path, overrides: dict[str, Any]) -> list[dict[str, Any]]:
    """One trainer and one sampler; at the end, a role move each way."""
    script = [{"step": STEPS + 1, "trainers": 2}, {"step": STEPS + 2, "trainers": 1}]
    folder.mkdir(parents=True)
    (folder / "policy.toml").write_text(as_toml(Policy(**load_policy("static").model_dump() | {"script": script})))
    trimtab.run(
        JOB, policy=folder / "policy.toml", out=folder / "run", overrides=overrides | {"train.steps": STEPS + 3}
    )
    return read_run(folder / "run")[1]


def main(folder: Path, data: Path) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    keys = {"data.path": str(data), "rollout.engine": "torch", "cluster.slots": 2, "train.max_groups": 1000}
    checked = checked_job(load_job(JOB, [f"{key}={value}" for key, value in keys.items()]), Policy())
    steps = whole_run(folder, keys)
    steady = steps[1 : STEPS + 1]
    whole = sum(sum(map(sum, step["response_tokens"])) for step in steady) / sum(step["interval_s"] for step in steady)
    engine, groups = bare_engine(checked, weights := local_weights(checked.job.model.name))
    trainer, noise_share = bare_trainer(checked, weights, groups)
    rows = [
        ["The bare engine, tokens/s", round(engine)],
        ["The bare trainer, tokens/s", round(trainer)],
        ["The whole run, tokens/s", f"{whole:.0f}, or {whole / min(engine, trainer):.0%} of the slower"],
        ["Measuring noise, of a step that does", f"{noise_share:.1%}"],
        ["A weight update, for the trainer", f"{median(step['publish_s'] for step in steady):.2f} s"],
        ["A weight update, for a sampler", f"{median(step['load_s'] for step in steady if step['load_s']):.2f} s"],
        ["A role move, each way", ", ".join(f"{step['move_s']:.2f} s" for step in steps if step["move_s"])],
    ]
    print_table(["what", "figure"], rows)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]).resolve())
