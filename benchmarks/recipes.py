"""The recipes, measured: `python -m benchmarks.recipes PART FOLDER [PASS_RATES_CSV]`.

PART is `presets`, `against_trl`, `replay` or `skipping`. Finished runs in FOLDER are kept and reused.
"""

import csv
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import trimtab
from benchmarks.tables import print_table
from trimtab.config.algorithm import PRESETS
from trimtab.config.shipped import shipped_folder
from trimtab.live.prompts.history import PromptHistory
from trimtab.records.run_folder import read_records, read_run

EXAMPLES = shipped_folder("examples")
SEEDS = range(3)
STEPS, STRETCH = 8, 2


def run(example: str, out: Path, policy: str = "default", **keys: Any) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    if not out.exists():
        overrides = {key.replace("__", "."): value for key, value in keys.items()}
        trimtab.run(EXAMPLES / example / "job.toml", policy=policy, out=out, overrides=overrides)
    return read_run(out)


def presets(folder: Path) -> None:
    rows = []
    for preset, against in [*((preset, "sampler") for preset in PRESETS), ("gspo", "trainer")]:
        keys = {"cluster__slots": 2, "train__learning_rate": 1e-4, "train__target_reward": 0.85}
        name, more = (
            (preset, {}) if against == "sampler" else (f"{preset}-decoupled", {"algorithm__ratio_against": against})
        )
        summary, steps = run("quickstart", folder / name, algorithm__preset=preset, **keys | more)
        lag, masked = (fmean(step[key] or 0 for step in steps) for key in ("staleness_mean", "masked_share"))
        rewards = f"{summary['reward_first']:.2f} to {summary['reward_last']:.2f}"
        rows.append(
            [
                f"`{name}`",
                rewards,
                summary["groups"]["trained"],
                f"{lag:.1f}",
                f"{masked:.1%}",
            ]
        )
    print_table(["preset", "reward", "groups", "mean lag", "tokens clipped"], rows)


def against_trl(folder: Path) -> None:
    """GRPO with no lag. Speed plays no part, so the two frameworks run side by side, on a core each."""

    def ours(seed: int) -> list[dict[str, Any]]:
        keys = {"cluster__slots": 1, "start__max_staleness": 0, "start__batch_groups": 4, "train__seed": seed}
        recipe = {"algorithm__preset": "grpo", "train__max_groups": 4 * STEPS, "train__keep_checkpoints": 0}
        return run("short-answers", folder / f"ours-{seed}", "static", **keys | recipe)[1]

    def theirs(seed: int) -> list[dict[str, Any]]:
        if not (out := folder / f"trl-{seed}").exists():
            keys = [
                "algorithm.preset=grpo",
                "start.batch_groups=4",
                f"train.max_groups={4 * STEPS}",
                f"train.seed={seed}",
            ]
            arguments = [EXAMPLES / "short-answers/job.toml", out, "float32-sdpa-by-32", *keys]
            environment = os.environ | {"OMP_NUM_THREADS": "1"}
            subprocess.run(
                [sys.executable, "-m", "benchmarks.trl_run", *map(str, arguments)], check=True, env=environment
            )
        return read_records(out / "steps.jsonl")

    with ThreadPoolExecutor(2) as pool:
        sides = list(pool.map(lambda side: [side(seed) for seed in SEEDS], (ours, theirs)))
    rows = []
    for first in range(0, STEPS, STRETCH):
        means = [
            [fmean(step["reward_mean"] for step in steps[first : first + STRETCH]) for steps in side] for side in sides
        ]
        rows.append(
            [f"{first + 1} to {first + STRETCH}", *(f"{fmean(each):.2f} ({stdev(each):.2f})" for each in means)]
        )
    print_table(["steps", "Trimtab", "TRL"], rows)


def replay(_: Path) -> None:
    """A skipped group's result is hidden from the history, and counts as lost if its rewards differed."""
    history, groups = PromptHistory(), []
    with Path(sys.argv[3]).open() as file:
        for row, line in enumerate(csv.DictReader(file)):
            for correct in line["correct_of_8_by_epoch"].split():
                groups.append((equal := correct in ("0", "8"), skipped := history.skips(row)))
                if not skipped:
                    history.add(row, equal)
    saved, lost = fmean(skipped for _, skipped in groups), fmean(skipped for equal, skipped in groups if not equal)
    print(f"Of {len(groups)} groups, {saved:.1%} were skipped. That lost {lost:.1%} of those whose rewards differed.")


def skipping(folder: Path) -> None:
    """The quickstart's first 64 prompts, for 25 epochs' worth of groups. Ever more groups become all right."""
    lines = (EXAMPLES / "quickstart/train.jsonl").read_text().splitlines(keepends=True)
    (data := folder / "few.jsonl").write_text("".join(lines[:64]))
    rows = []
    for seed in SEEDS[:2]:
        for skips in (False, True):
            keys = {"cluster__slots": 2, "train__learning_rate": 1e-4, "train__max_groups": 1600, "train__seed": seed}
            summary, steps = run(
                "quickstart",
                folder / f"skip-{skips}-{seed}",
                "static",
                data__path=data,
                data__skip_equal_prompts=skips,
                eval__path=data,
                eval__samples=8,
                eval__every_steps=10**6,
                **keys,
            )
            useful = sum(step["groups"] - step["skipped_groups"] for step in steps)
            rows.append(
                [
                    seed,
                    skips,
                    summary["groups"].get("passed_over", 0),
                    useful,
                    summary["eval_reward_last"],
                    f"{steps[-1]['time_s']:.0f}",
                ]
            )
    print_table(
        ["seed", "skipping", "prompts skipped", "groups with a gradient", "final reward on all 64", "seconds"], rows
    )


if __name__ == "__main__":
    (place := Path(sys.argv[2]).resolve()).mkdir(parents=True, exist_ok=True)
    {part.__name__: part for part in (presets, against_trl, replay, skipping)}[sys.argv[1]](place)
