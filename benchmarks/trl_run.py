"""A job file on TRL's `GRPOTrainer`: `python -m benchmarks.trl_run JOB OUT SETTING [KEY=VALUE]...`.

It takes the job's model, prompts, reward, group size, batch, token limit, learning rate, LoRA rank and end. It writes
`OUT/steps.jsonl` and `OUT/models` as a run of ours does.
"""

import json
import math
import os
import runpy
import time
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any

from typer import Argument

from benchmarks.command_line import run_command
from trimtab.config.job import Job, load_job
from trimtab.config.trainer_settings import lora_of
from trimtab.live.checkpoints.kept_models import KeptModels


def _tuned(precision: str, attention: str, **more: Any) -> dict[str, Any]:
    """`mixed` keeps float32 weights and computes in bfloat16, as we do on a CPU that has it."""
    model = {"dtype": "bfloat16" if precision == "bfloat16" else "float32", "attn_implementation": attention}
    return {"model_init_kwargs": model, "bf16": precision == "mixed", "activation_checkpointing": False, **more}


SETTINGS = {
    name: setting
    for precision in ("float32", "mixed", "bfloat16")
    for name, setting in {
        f"{precision}-sdpa": _tuned(precision, "sdpa"),
        f"{precision}-eager": _tuned(precision, "eager"),
        f"{precision}-eager-static": _tuned(precision, "eager", cache_implementation="static"),
        f"{precision}-sdpa-by-2": _tuned(precision, "sdpa", per_device_train_batch_size=2),
        f"{precision}-sdpa-by-32": _tuned(precision, "sdpa", per_device_train_batch_size=32),
    }.items()
}


def prompts_of(job: Job) -> list[dict[str, Any]]:
    """A `question` is put to a chat model, and a `prompt` is plain text."""
    system = [{"role": "system", "content": job.data.system_prompt}] if job.data.system_prompt else []
    rows = map(json.loads, Path(job.data.path).read_text().splitlines())
    return [
        {
            "prompt": row.get("prompt") or [*system, {"role": "user", "content": row["question"]}],
            "answer": row["answer"],
        }
        for row in rows
    ]


def arguments_of(job: Job, out: Path, setting: str) -> dict[str, Any]:
    chosen = {"per_device_train_batch_size": job.rollout.group_size} | SETTINGS[setting]
    rollouts = job.start.batch_groups * job.rollout.group_size
    chosen["per_device_train_batch_size"] = min(chosen["per_device_train_batch_size"], rollouts)
    return chosen | {
        **({"loss_type": "grpo"} if job.algorithm.preset == "grpo" else {}),
        "output_dir": str(out),
        "use_cpu": True,
        "num_generations": job.rollout.group_size,
        "max_completion_length": job.rollout.max_tokens,
        "gradient_accumulation_steps": rollouts // chosen["per_device_train_batch_size"],
        "max_steps": job.train.max_groups // job.start.batch_groups,
        "learning_rate": job.train.learning_rate,
        "lr_scheduler_type": "constant",
        "shuffle_dataset": job.data.shuffle,
        "seed": job.train.seed,
        "save_strategy": "no",
        "logging_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def train(job: Job, out: Path, setting: str) -> None:
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    file, _, name = job.reward.function.rpartition(":")
    score = runpy.run_path(file)[name]
    rewards: list[float] = []
    lengths: list[int] = []
    rollouts = job.start.batch_groups * job.rollout.group_size
    window = job.train.target_window_groups * job.rollout.group_size

    def reward(completions: list[Any], completion_ids: list[list[int]], answer: list[str], **_: Any) -> list[float]:
        lengths.extend(map(len, completion_ids))
        texts = [each if isinstance(each, str) else each[0]["content"] for each in completions]
        rewards.extend(map(score, texts, answer))
        return rewards[-len(completions) :]

    class Recorder(TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            self.started = time.monotonic()

        def on_step_end(self, _: Any, state: Any, control: Any, **__: Any) -> None:
            record = {"step": state.global_step, "time_s": time.monotonic() - self.started}
            record |= {"reward_mean": fmean(rewards[-rollouts:]), "response_tokens": [lengths[-rollouts:]]}
            with (out / "steps.jsonl").open("a") as steps:
                print(json.dumps(record), file=steps)
            if (every := job.train.keep_model_every_steps) and state.global_step % every == 0:
                trainer.model.save_pretrained(KeptModels(out).path(state.global_step))
            control.should_training_stop |= record["time_s"] >= (job.train.max_time_s or math.inf)
            if job.train.target_reward is not None and len(rewards) >= window:
                control.should_training_stop |= fmean(rewards[-window:]) >= job.train.target_reward

    config = GRPOConfig(**arguments_of(job, out, setting))
    data = Dataset.from_list(prompts_of(job))
    lora = lora_of(job)
    adapter = lora and LoraConfig("CAUSAL_LM", r=lora.rank, lora_alpha=lora.alpha, target_modules="all-linear")
    trainer = GRPOTrainer(
        job.model.name, reward, args=config, train_dataset=data, callbacks=[Recorder()], peft_config=adapter
    )
    trainer.train()
    trainer.save_model(str(out / "model"))


def main(job: Path, out: Path, setting: str, keys: Annotated[list[str] | None, Argument()] = None) -> None:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    out.mkdir(parents=True)
    train(load_job(job, keys or []), out, setting)


if __name__ == "__main__":
    run_command(__doc__, main)
