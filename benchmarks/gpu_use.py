"""What `thrifty` saves, and what wider slots gain (simulated): `python -m benchmarks.gpu_use [SEEDS]`.

The baseline of `thrifty` is `default` at the slot width that `plan` recommends. The shipped scenarios have slots of one
GPU, on which `default` leaves more GPUs idle, so `thrifty` would there be credited with what a better width saves too.
Every run has `overlap_sync`.
"""

from typing import Annotated, Any

from typer import Argument

from benchmarks.command_line import run_command
from benchmarks.runs import EXAMPLES, mean_cost
from benchmarks.tables import print_table
from trimtab.simulation.planning.cluster_size import at_best_width
from trimtab.simulation.scenario import Scenario, load_scenario

NAMES = "steady-64", "growing-64", "growing-512"
PESSIMISTIC_BASE = {1: 1.0, 2: 0.84, 4: 0.73, 8: 0.73}
"""How Llama-3-8B's base latency fell with the width on an older vLLM (argonne-lcf/LLM-Inference-Bench, up to 4)."""


def with_pessimistic_latency(narrow: Scenario, wide: Scenario) -> Scenario:
    base_ms = narrow.profile.decode.base_ms * PESSIMISTIC_BASE[wide.profile.gpus_per_slot]
    decode = wide.profile.decode.model_copy(update={"base_ms": base_ms})
    return wide.model_copy(update={"profile": wide.profile.model_copy(update={"decode": decode})})


def row_for(name: str, seeds: range) -> list[Any]:
    narrow = load_scenario(EXAMPLES / f"scenarios/{name}.toml", ["overlap_sync=true"])
    wide = at_best_width(narrow)
    baseline = mean_cost(wide, "default", seeds)
    thrifty = mean_cost(wide, "thrifty", seeds)
    at_one_gpu = mean_cost(narrow, "default", seeds)
    pessimistic = mean_cost(with_pessimistic_latency(narrow, wide), "default", seeds)
    return [
        name,
        wide.profile.gpus_per_slot,
        f"{1 - thrifty.gpu_hours / baseline.gpu_hours:.1%}",
        baseline.hours / thrifty.hours,
        at_one_gpu.hours / baseline.hours,
        at_one_gpu.hours / pessimistic.hours,
    ]


def main(seeds: Annotated[int, Argument()] = 2) -> None:
    header = ["scenario", "width", "GPU-hours that thrifty saves", "its speed", "speed over width 1", "if pessimistic"]
    print_table(header, [row_for(name, range(seeds)) for name in NAMES])


if __name__ == "__main__":
    run_command(__doc__, main)
