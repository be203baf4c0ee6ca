"""Draws the knobs of a simulated run: `python -m benchmarks.plot_drift SCENARIO.toml OUT.png`. Needs matplotlib."""

from pathlib import Path

from matplotlib import pyplot

from benchmarks.command_line import run_command
from controller.policy import Policy
from trimtab.simulation.records import Records
from trimtab.simulation.scenario import load_scenario
from trimtab.simulation.simulate import simulate

PANELS = {
    "response tokens": ["response_tokens_mean"],
    "slots": ["trainers", "samplers"],
    "groups": ["batch_groups", "noise_scale_groups"],
    "rollouts a sampler": ["concurrency"],
    "versions": ["max_staleness", "staleness_mean"],
}


def main(scenario: Path, out: Path) -> None:
    records = Records()
    simulate(load_scenario(scenario), Policy(), 0, [records])
    hours = [step.time_s / 3600 for step in records.steps]
    figure, axes = pyplot.subplots(len(PANELS), sharex=True, figsize=(8, 7.5), layout="constrained")
    for axis, (unit, keys) in zip(axes, PANELS.items(), strict=True):
        for key in keys:
            axis.step(hours, [getattr(step, key) for step in records.steps], label=key, linewidth=1.2)
        axis.set(ylabel=unit, ylim=(0, None))
        axis.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    axes[-1].set_xlabel("hours")
    figure.suptitle(f"{scenario.stem}, default policy (simulated)")
    figure.savefig(out, dpi=90)


if __name__ == "__main__":
    run_command(__doc__, main)
