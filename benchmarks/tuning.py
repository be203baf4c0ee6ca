"""What tuning finds, simulated: `python -m benchmarks.tuning PART FOLDER`. PART is `poor`, `unusual` or `shipped`."""

import sys
import time
from pathlib import Path
from statistics import geometric_mean

from benchmarks.tables import print_table
from controller.policy import Policy
from trimtab.shipped import shipped_folder
from trimtab.simulation.scenario import load_scenario
from trimtab.simulation.simulate import simulate
from trimtab.steering.policy_file import load_policy
from trimtab.tuning.tune import Options, tune

SCENARIOS = shipped_folder("examples") / "scenarios"
UNSEEN_SEEDS = range(900_000, 900_005)
POOR = """
estimation = { half_life_steps = 30.0, min_samples = 6 }
planner = { every_steps = 16, staleness_tolerance = 0.05, bias_per_lag = 0.04 }

[guards]
min_gain = 0.1
min_move_gain = 0.2
urgent_gain = 1.0
persist_steps = 12
cooldown_steps = 20
max_change_factor = 1.25
"""


def hours(scenario: Path, policy: Policy) -> float:
    return geometric_mean(simulate(load_scenario(scenario), policy, seed)["hours"] for seed in UNSEEN_SEEDS)


def poor(folder: Path) -> None:
    """As it ships; and with the default policy's numbers kept out of the study, so that the search is on its own."""
    scenario, base, rows = shipped_folder("examples") / "tuning/short-32.toml", folder / "poor.toml", []
    base.write_text(POOR)
    before, default = (hours(scenario, load_policy(name)) for name in (str(base), "default"))
    for name, try_default in (("as-shipped", True), ("search-alone", False)):
        out = folder / f"{name}.toml"
        print(tune([scenario], out, Options(str(base), trials=60, seeds=2, try_default=try_default))["finding"])
        after = hours(scenario, load_policy(str(out)))
        rows.append([name, before, after, default, f"{(before - after) / (before - default):.0%}"])
        print_table(["", "poor", "tuned", "default", "gap recovered"], rows[-1:])


def unusual(folder: Path) -> None:
    result = tune(
        [shipped_folder("examples") / "tuning/slow-moves.toml"], folder / "slow-moves.toml", Options(trials=60)
    )
    print(result["finding"], list(result["importances"].items())[:4], result["changes"], sep="\n")


def shipped(folder: Path) -> None:
    """Also the measure of tuning's speed, so run nothing else meanwhile."""
    tuned_on = [SCENARIOS / f"{name}-64.toml" for name in ("steady", "growing", "zero-advantage")]
    started = time.monotonic()
    result = tune(tuned_on, folder / "shipped.toml", Options(trials=100, seeds=2))
    print(result["finding"], result["changes"], f"It took {(time.monotonic() - started) / 60:.1f} min.", sep="\n")


if __name__ == "__main__":
    Path(sys.argv[2]).mkdir(parents=True, exist_ok=True)
    {part.__name__: part for part in (poor, unusual, shipped)}[sys.argv[1]](Path(sys.argv[2]))
