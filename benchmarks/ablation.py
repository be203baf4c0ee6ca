"""What each knob earns, and how calm the run is, simulated: `python -m benchmarks.ablation [SCENARIO.toml ...]`."""

from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise
from pathlib import Path
from statistics import geometric_mean
from typing import Annotated, Any

from typer import Argument

from benchmarks.baselines import single_turn_scenarios
from benchmarks.command_line import run_command
from benchmarks.tables import print_table
from controller.knobs import KNOBS
from controller.policy import Policy
from trimtab.simulation.records import Records
from trimtab.simulation.scenario import load_scenario
from trimtab.simulation.simulate import simulate


def row_for(path: Path) -> list[Any]:
    scenario = load_scenario(path)
    records = Records()
    hours = simulate(scenario, Policy(), 0, [records])["hours"]
    late = [step.trainers for step in records.steps if step.time_s > records.steps[-1].time_s / 5]
    late_moves = sum(before != after for before, after in pairwise(late))
    pinned = [Policy.model_validate({knob: {"mode": "pinned"}}) for knob in KNOBS]
    speeds = [hours / simulate(scenario, policy, 0)["hours"] for policy in pinned]
    return [path.stem, *speeds, late_moves]


def main(scenarios: Annotated[list[Path] | None, Argument()] = None) -> None:
    with ProcessPoolExecutor() as pool:
        rows = list(pool.map(row_for, scenarios or single_turn_scenarios()))
    means = [geometric_mean(row[1 + index] for row in rows) for index in range(len(KNOBS))]
    print_table(["scenario", *KNOBS, "late moves"], [*rows, ["**all**", *means, ""]])


if __name__ == "__main__":
    run_command(__doc__, main)
