"""Real runs under seeded faults: `python -m benchmarks.faults FOLDER [RUNS]`.

The seed fixes what is done, to whom and at which step. The machine's timing decides the rest. A fault comes at a role
move, a weight sync, a checkpoint or any moment. `KINDS` has the 25 faults of a run, and `broken_laws` what must hold.
"""

import contextlib
import random
import re
import signal
import time
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median
from typing import Annotated, Any, NamedTuple

import psutil
from safetensors.torch import load_file
from typer import Argument

from benchmarks.command_line import run_command
from benchmarks.mishaps import contents, narrower_model, tear
from benchmarks.tables import print_table
from benchmarks.watched_run import WatchedRun
from trimtab.records.reading import read_summary

EPOCHS = 2
BATCH_GROUPS = 4
LIMIT = 2
SLOTS = 3
MOVE_EVERY_STEPS = 5
STEPS_A_FAULT = 6
STEPS_WITHOUT_A_RAYLET = 40
"""A run goes on training for some seconds after its raylet is killed, so it needs steps to spare."""
HANG_S = 300
QUICK_STOP_S = 30
REWARD_FAULTS = ("raise", "nan", "hang", "die", "fork")
GENTLE_STOPS = ("hangup", "terminate-all", "wrong-model")
HARD_STOPS = ("driver", "torn", "raylet")
KINDS = ("kill",) * 9 + ("freeze",) * 3 + REWARD_FAULTS + ("fork", "raise") + GENTLE_STOPS + HARD_STOPS
MOMENTS = ("any", "move", "sync", "checkpoint")


class Fault(NamedTuple):
    kind: str
    moment: str
    slot: int


class Outcome(NamedTuple):
    injected: list[Fault]
    broken_laws: list[str]
    recoveries: list[tuple[str, float]]


def survive(folder: Path, faults: list[Fault], seed: int, poisoned: bool = False) -> Outcome:
    """Every other seed keeps no checkpoints. If `poisoned`, one prompt also crashes each sampler that takes it."""
    lengths = [STEPS_WITHOUT_A_RAYLET if fault.kind == "raylet" else STEPS_A_FAULT for fault in faults]
    rows = (sum(lengths) + 2 * STEPS_A_FAULT) * BATCH_GROUPS // EPOCHS
    script = [{"step": MOVE_EVERY_STEPS * n, "trainers": 1 + n % 2} for n in range(1, rows)]
    keys = {
        "train.max_groups": EPOCHS * rows,
        "train.checkpoint_every_steps": 4,
        "train.keep_checkpoints": 0 if seed % 2 else 2,
        "train.seed": seed,
        "rollout.max_tokens": 24,
        "reward.timeout_s": 2,
        "start.batch_groups": BATCH_GROUPS,
        "start.max_staleness": LIMIT,
        "cluster.slots": SLOTS,
        "cluster.cpu_share": 1.0,
        "cluster.weight_sync": "broadcast",
        "cluster.hang_timeout_s": 5,
        "cluster.timeout_s": 120,
    }
    run = WatchedRun(folder, rows, script, keys, poisoned)
    rng = random.Random(seed)
    injected, broken, resumes_s = [], [], []
    try:
        for number, fault in enumerate(faults):
            wait(run, lambda number=number: run.step() > sum(lengths[:number]) + STEPS_A_FAULT / 2)
            _wait_for_moment(run, fault.moment, rng)
            if not run.running:
                break
            injected.append(fault)
            if fault.kind in GENTLE_STOPS + HARD_STOPS:
                broken += stop(run, fault.kind)
                resumes_s.append(resume(run))
            else:
                _inject(run, fault)
        started = run.descendants()
        wait(run, lambda: False)
        summary = run.summary()
    finally:
        run.process.kill()
    laws = {
        "each score is that of its own response": all(
            each["reward"] == zlib.crc32(each["response"].encode()) % 100 / 100 for each in run.records("samples")
        ),
        "no process outlives the driver": not survivors(started),
    }
    recoveries = [(_kind_of(each["what"]), each["recovery_s"]) for each in run.records("faults") if each["recovery_s"]]
    recoveries += [("the run, until a step after `--resume`", seconds) for seconds in resumes_s]
    return Outcome(injected, broken + broken_laws(run, summary, rows, laws), recoveries)


def broken_laws(run: WatchedRun, summary: dict[str, Any], rows: int, own_laws: dict[str, bool]) -> list[str]:
    steps = run.records("steps")
    trained = Counter(row for step in steps for row in step["prompt_ids"])
    after_first_checkpoint = (run.folder / "terminal.log").read_text().partition("\n    9 ")[2]  # 8's waits for 4's
    laws = own_laws | {
        f"it finishes ({summary.get('error')})": summary.get("status") == "finished",
        "each step is recorded once": [step["step"] for step in steps] == list(range(1, summary.get("steps", 0) + 1)),
        "each prompt is trained once an epoch": trained == dict.fromkeys(range(rows), EPOCHS),
        "the staleness limit holds": all(step["staleness_max"] <= LIMIT for step in steps),
        "the trained model is saved": _is_trained(run),
        "it never starts again": not re.search("from step 0,|starts again", after_first_checkpoint),
    }
    return [law for law, holds in laws.items() if not holds]


def wait(run: WatchedRun, condition: Callable[[], object], interval_s: float = 0.01) -> None:
    deadline = time.monotonic() + HANG_S
    while run.running and not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"the run in {run.folder} hangs")
        time.sleep(interval_s)


def _wait_for_moment(run: WatchedRun, moment: str, rng: random.Random) -> None:
    """A step's line is written just before its weights are sent, and before the move that follows it."""
    step = run.step()
    if moment == "checkpoint":
        wait(run, lambda: any(run.out.glob("checkpoints/*.part/*")), 0.001)
    elif moment == "sync":
        wait(run, lambda: run.step() > step, 0.001)
    elif moment == "move":
        wait(run, lambda: run.step() >= (step // MOVE_EVERY_STEPS + 1) * MOVE_EVERY_STEPS, 0.002)
        time.sleep(rng.uniform(0, 0.1))
    else:
        time.sleep(rng.uniform(0, 0.3))


def _inject(run: WatchedRun, fault: Fault) -> None:
    if fault.kind in REWARD_FAULTS:
        (run.folder / f"fault-{fault.kind}").touch()
        return
    with contextlib.suppress(psutil.NoSuchProcess):
        well = [each for each in run.workers() if each.status() not in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE)]
        victim = well[fault.slot % len(well)]
        victim.send_signal(signal.SIGKILL if fault.kind == "kill" else signal.SIGSTOP)


def stop(run: WatchedRun, kind: str) -> list[str]:
    """End the run in this way, and return the laws that it broke."""
    started = run.descendants()
    began = time.monotonic()
    driver = psutil.Process(run.process.pid)
    raylet = [each for each in driver.children() if each.name() == "raylet"]
    victims = {"terminate-all": [driver, *started], "raylet": raylet}.get(kind, [driver])
    for victim in victims:
        with contextlib.suppress(psutil.NoSuchProcess):
            victim.send_signal(_signal_of(kind))
    wait(run, lambda: False)
    run.summary()
    laws = {"it stops quickly": time.monotonic() - began < QUICK_STOP_S, "no process is left": not survivors(started)}
    summary = read_summary(run.out)
    if kind in GENTLE_STOPS:
        saved = (run.out / f"checkpoints/step-{summary.get('steps', 0):06}").exists()
        laws["its last step is saved"] = summary.get("status") == "interrupted" and saved
    if kind == "raylet":
        laws["it leaves a summary"] = summary.get("status") == "failed"
    if kind == "torn":
        tear(run.out)
    if kind == "wrong-model":
        before = contents(run.out)
        run.start(**{"model.name": narrower_model(run.folder / "model", run.folder / "narrower")})
        refused = "another architecture" in run.summary().get("error", "") and run.process.returncode == 2
        laws["the resume is refused, and changes nothing"] = refused and contents(run.out) == before
    return [f"after {kind}, {law}" for law, holds in laws.items() if not holds]


def _signal_of(stop_kind: str) -> signal.Signals:
    if stop_kind in HARD_STOPS:
        return signal.SIGKILL
    return signal.SIGHUP if stop_kind == "hangup" else signal.SIGTERM


def resume(run: WatchedRun) -> float:
    began = time.monotonic()
    written = run.records("steps")
    run.start()
    wait(run, lambda: any(last not in written for last in run.records("steps")[-1:]), 0.1)
    return time.monotonic() - began


def survivors(started: list[psutil.Process]) -> list[psutil.Process]:
    """Return those that are still running after a while, and end them."""

    def running() -> Iterator[psutil.Process]:
        for process in started:
            with contextlib.suppress(psutil.NoSuchProcess):
                if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                    yield process

    deadline = time.monotonic() + 15
    while (alive := list(running())) and time.monotonic() < deadline:
        time.sleep(0.1)
    for process in alive:
        process.kill()
    return alive


def _is_trained(run: WatchedRun) -> bool:
    if not (run.out / "model/model.safetensors").exists():
        return False
    start, end = (load_file(folder / "model/model.safetensors") for folder in (run.folder, run.out))
    name = "model.layers.0.mlp.up_proj.weight"
    return start.keys() == end.keys() and bool(end[name].isfinite().all()) and not end[name].equal(start[name])


def _kind_of(what: str) -> str:
    if what.startswith("the sampler"):
        return "sampler"
    return "trainer" if "trainer" in what else "a slot that was starting"


def main(folder: Path, runs: Annotated[int, Argument()] = 8) -> None:
    outcomes = []
    for seed in range(runs):
        rng = random.Random(seed)
        faults = [Fault(kind, rng.choice(MOMENTS), rng.randrange(SLOTS)) for kind in rng.sample(KINDS, len(KINDS))]
        outcome = survive(folder.resolve() / f"seed-{seed}", faults, seed, poisoned=True)
        outcomes.append(outcome)
        print(f"seed {seed}: {len(outcome.injected)} faults; broken: {outcome.broken_laws or 'nothing'}", flush=True)
    injected = [fault for outcome in outcomes for fault in outcome.injected]
    print(dict(Counter(fault.kind for fault in injected)), dict(Counter(fault.moment for fault in injected)))
    times = defaultdict(list)
    for kind, seconds in (recovery for outcome in outcomes for recovery in outcome.recoveries):
        times[kind].append(seconds)
    rows = [[kind, len(each), f"{median(each):.1f} s", f"{max(each):.1f} s"] for kind, each in times.items()]
    print_table(["lost", "recoveries", "median", "longest"], rows)


if __name__ == "__main__":
    run_command(__doc__, main)
