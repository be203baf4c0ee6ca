"""Measures the CPU time of the vLLM engine for each token, on a model so small that nearly all of it is Python.

.venv-vllm/bin/python -m benchmarks.sampler_python
"""

import statistics
import tempfile
import time

from transformers import LlamaConfig, LlamaForCausalLM

from sampler.engine import Engine, EngineConfig
from sampler.rollout import Rollout
from sampler.vllm_engine import VllmEngine

SEATS = 512
STEPS = 200
REPEATS = 5


def microseconds_a_token(engine: Engine) -> float:
    for group in range(SEATS):
        engine.submit(Rollout(group, 0, [1, 2, 3], STEPS + 1))
    engine.step()
    started = time.process_time()
    while engine.busy:
        engine.step()
    return 1e6 * (time.process_time() - started) / (STEPS * SEATS)


def main() -> None:
    sizes = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64}
    with tempfile.TemporaryDirectory() as model:
        LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=1, num_attention_heads=1)).save_pretrained(model)
        engine = VllmEngine(EngineConfig(model, "cpu", "float32", 1.0, frozenset(), 2 * STEPS, SEATS))
        times = [microseconds_a_token(engine) for _ in range(REPEATS)]
    print(f"{statistics.median(times):.1f} microseconds a token ({min(times):.1f} to {max(times):.1f})")


if __name__ == "__main__":
    main()
