"""`advise` against a real sweep of the GPU split: `python -m benchmarks.real_advice SLIME_SPLITS_CSV`.

Each asynchronous run of the sweep (mjacob1002/slime, 1404de5) is written as slime's log, whole and then one step at a
time. From that, `advise` predicts the step time with one more sampler, which the next run measured.
"""

import tempfile
from pathlib import Path
from typing import Any

import pandas as pd

from benchmarks.command_line import run_command
from benchmarks.tables import print_table
from trimtab.advise.advice import Hints
from trimtab.advise.commands import advise

KEYS = {
    "rollout_s": "perf/rollout_time",
    "train_s": "perf/train_time",
    "train_wait_s": "perf/train_wait_time",
    "sync_s": "perf/update_weights_time",
    "response_mean": "rollout/response_len/mean",
    "response_max": "rollout/response_len/max",
}


def advice_on(steps: pd.DataFrame, samplers: int) -> tuple[str, float]:
    """The bottleneck, and the predicted step time with one more sampler."""
    rows = steps.set_index("step")[list(KEYS)].rename(columns=KEYS).to_dict("index")
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "slime.log")
        log.write_text("".join(f"perf {step}: {row}\n" for step, row in rows.items()))
        result: dict[str, Any] = advise([str(log)], Hints(1, samplers), False, None, 1.0, print)
    (more,) = (each for each in result["splits"] if (each["trainers"], each["samplers"]) == (1, samplers + 1))
    return result["bottleneck"], more["step_s"]


def main(csv: Path) -> None:
    runs = dict(list(pd.read_csv(csv).query("layout == 'async'").groupby("samplers")))
    rows = []
    for samplers in sorted(runs)[:-1]:
        measured_s = runs[samplers + 1].query("step > 0").step_s.mean()
        bottleneck, predicted_s = advice_on(runs[samplers], samplers)
        alone = [advice_on(step, samplers)[1] for _, step in runs[samplers].query("step > 0").groupby("step")]
        errors = [f"{seconds / measured_s - 1:+.0%}" for seconds in (predicted_s, min(alone), max(alone))]
        rows.append([samplers, bottleneck, round(predicted_s), round(measured_s), errors[0], " to ".join(errors[1:])])
    print_table(["samplers", "bottleneck", "predicted s", "measured s", "error", "from one step alone"], rows)


if __name__ == "__main__":
    run_command(__doc__, main)
