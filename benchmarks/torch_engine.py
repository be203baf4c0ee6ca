"""The torch engine against the continuous batching in `transformers`: `python -m benchmarks.torch_engine`."""

import time

import torch
from transformers import AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig

from benchmarks.command_line import run_command
from sampler.engine import EngineConfig
from sampler.rollout import Rollout
from sampler.torch_engine import TorchEngine

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_TOKENS = 32


def main() -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    prompts = [prompt for prompt in torch.randint(100, 20_000, (8, 100)).tolist() for _ in range(8)]

    engine = TorchEngine(EngineConfig(MODEL, "cpu", "bfloat16", 1.0, frozenset(), 1024, len(prompts)))
    started = time.perf_counter()
    for index, prompt in enumerate(prompts):
        engine.submit(Rollout(0, index, prompt, NEW_TOKENS))
    while engine.busy:
        engine.step()
    print(f"torch engine: {time.perf_counter() - started:.1f} s")

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    sampling = GenerationConfig(max_new_tokens=NEW_TOKENS, do_sample=True, eos_token_id=-1)
    batching = ContinuousBatchingConfig(return_logprobs=True, max_memory_percent=0.1)
    started = time.perf_counter()
    model.generate_batch(prompts, generation_config=sampling, continuous_batching_config=batching, progress_bar=False)
    print(f"transformers: {time.perf_counter() - started:.1f} s")


if __name__ == "__main__":
    run_command(__doc__, main)
