"""Real TRL trainers on the quickstart's model.

`AsyncGRPOTrainer` needs GPUs for three things, which stand-ins replace here: its attention kernel, the transfer of
weights to a vLLM server, and the worker that samples from that server. Its loop, queue, batches and loss are real.
"""

import itertools
import json
import queue
import threading
import time
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch

from tests.trimtab.commands import ROOT

QUICKSTART = ROOT / "examples/quickstart"
ROWS = [json.loads(line) for line in (QUICKSTART / "train.jsonl").read_text().splitlines()]
ARGUMENTS = {
    "use_cpu": True,
    "bf16": False,
    "num_generations": 4,
    "max_completion_length": 4,
    "learning_rate": 1e-4,
    "report_to": "none",
    "save_strategy": "no",
    "disable_tqdm": True,
    "logging_steps": 1,
    "activation_checkpointing": False,
}


def grpo(folder, callbacks, rows=200, held_out=None, **arguments):
    """The trainer has `prompts`, with those that it has trained on."""
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    seen = []

    def reward(prompts, completion_ids, **_):
        seen.extend(prompts[::4])
        return [float(sum(ids) % 2) for ids in completion_ids]

    sizes = {"per_device_train_batch_size": 8, "steps_per_generation": 1, "gradient_accumulation_steps": 2}
    config = GRPOConfig(str(folder), **ARGUMENTS | sizes | {"temperature": 3.0} | arguments)
    data = Dataset.from_list(ROWS[:rows])
    sets = {"train_dataset": data, "eval_dataset": held_out and Dataset.from_list(ROWS[-held_out:])}
    trainer = GRPOTrainer(str(QUICKSTART / "model"), reward, args=config, callbacks=callbacks, **sets)
    trainer.prompts = seen
    return trainer


def attention(query, key, value, cu_seqlens_q, cu_seqlens_k, softmax_scale, **_):
    outputs = []
    for queries, keys in zip(itertools.pairwise(cu_seqlens_q), itertools.pairwise(cu_seqlens_k), strict=True):
        q, k, v = (x[slice(*ends)].transpose(0, 1) for x, ends in ((query, queries), (key, keys), (value, keys)))
        mask = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool).tril(k.shape[1] - q.shape[1])
        outputs.append(
            torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, scale=softmax_scale, enable_gqa=True)
        )
    return torch.cat(outputs, 1).transpose(0, 1)


class Worker:
    """Makes up one-token responses with the version of the moment, as far ahead as the trainer allows."""

    def __init__(self, *_, **__):
        self.rollout_buffer, self.token_allowance = queue.Queue(), SimpleNamespace(value=0)
        self.metrics_queue = queue.Queue()
        self._loop_kwargs, self.version, self.stopped = {}, 0, threading.Event()

    def update_model_version(self, version):
        self.version = version

    def check_health(self, _):
        assert self.thread.is_alive()

    def start(self):
        self.thread = threading.Thread(target=self.sample, daemon=True)
        self.thread.start()

    def stop(self):
        self.stopped.set()
        self.thread.join()

    def sample(self):
        from trl.trainer.async_grpo_trainer import RolloutSample

        random, none = np.random.default_rng(0), np.zeros((8, 0))
        for group in itertools.count():
            while group * 32 >= self.token_allowance.value and not self.stopped.is_set():
                time.sleep(0.002)
            if self.stopped.is_set():
                return
            prompt = random.integers(3, 12, 7)
            for answer in (3, 4, 5, 6):
                tokens, mask, reward = np.append(prompt, answer), np.arange(8) // 7, float(answer == 3)
                masks = np.zeros(0, int), np.zeros(8, int), none.astype(int), none
                self.rollout_buffer.put(
                    RolloutSample(
                        [],
                        [],
                        tokens,
                        mask,
                        -3.0 * mask,
                        *masks,
                        reward - 0.25,
                        self.version,
                        group,
                        {"reward": reward},
                    )
                )


def train_async(folder, callbacks, **arguments):
    from datasets import Dataset
    from trl import AsyncGRPOConfig, AsyncGRPOTrainer

    stand_ins = {
        "_flash_attn": lambda *_: SimpleNamespace(flash_attn_varlen_func=attention),
        "AsyncVLLMClient": mock.Mock(),
        "WeightTransferClient": mock.Mock(),
        "AsyncRolloutWorker": Worker,
        "get_peak_flops_per_device": lambda *_: None,
    }
    with mock.patch.multiple("trl.trainer.async_grpo_trainer", **stand_ins):
        sizes = {"token_budget": 32, "gradient_accumulation_steps": 2, "max_staleness": 2, "dtype": "float32"}
        config, data = AsyncGRPOConfig(str(folder), **ARGUMENTS | sizes | arguments), Dataset.from_list(ROWS[:8])
        trainer = AsyncGRPOTrainer(str(QUICKSTART / "model"), lambda **_: [], config, data, callbacks=callbacks)
        trainer.train()
    return trainer
