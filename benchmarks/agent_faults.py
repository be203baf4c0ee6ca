"""Real runs with an environment under seeded faults: `python -m benchmarks.agent_faults FOLDER [RUNS]`.

Each run also moves a slot, lends the trainers and evaluates, all while episodes wait for their tool.
"""

import contextlib
import random
import signal
import zlib
from collections import Counter
from pathlib import Path
from typing import Annotated

import psutil
from typer import Argument

from benchmarks.command_line import run_command
from benchmarks.faults import BATCH_GROUPS, EPOCHS, LIMIT, Fault, Outcome, broken_laws, resume, stop, survivors, wait
from benchmarks.watched_run import WatchedRun
from trimtab.episodes.hosts.keeper import HOST_MODULE

IN_THE_ENVIRONMENT = ("raise", "nan", "hang", "die", "tool")
STOPS = ("terminate-all", "hangup", "driver")
KINDS = (*IN_THE_ENVIRONMENT * 2, "runner", "runner", "freeze-runner", "freeze-host", "kill", "kill", *STOPS)
STEPS_A_FAULT = 4
TIMEOUT_S = 3
ENVIRONMENT = '''
import os
import time
import zlib
from pathlib import Path

from boxes import Boxes

HERE = Path(__file__).parent


def ordered(kind):
    """A file beside this one orders one fault."""
    try:
        (HERE / f"fault-{kind}").unlink()
    except FileNotFoundError:
        return False
    return True


def note(event):
    with (HERE / f"events-{os.getpid()}").open("a") as events:
        print(event, file=events)


class Faulty(Boxes):
    def __init__(self):
        note("made")

    def reset(self, **row):
        if ordered("raise"):
            raise ValueError("an injected fault")
        super().reset(**row)

    def look(self, box: str) -> str:
        """Look into a box.

        Args:
            box: The letter on the box.
        """
        if ordered("die"):
            note("killed")
            os._exit(1)
        if ordered("tool"):
            raise OSError("an injected fault")
        time.sleep(1000 if ordered("hang") else 0.05)
        return self._contents.get(box, "empty")

    def close(self):
        note("closed")


def score(response, messages):
    return float("nan") if ordered("nan") else (zlib.crc32(response.encode()) % 100 + len(messages)) / 100
'''


def survive(folder: Path, kinds: list[str], seed: int) -> Outcome:
    rows = (len(kinds) + 2) * STEPS_A_FAULT * BATCH_GROUPS // EPOCHS
    script = [{"step": 3 * n, "trainers": 1 + n % 2, "lending": n % 2 == 1} for n in range(1, rows)]
    keys = {
        "environment.factory": "rewards.py:Faulty",
        "environment.timeout_s": TIMEOUT_S,
        "reward.function": "rewards.py:score",
        "reward.timeout_s": TIMEOUT_S,
        "eval.path": "train.jsonl",
        "eval.max_prompts": 6,
        "eval.every_steps": 10,
        "train.max_groups": EPOCHS * rows,
        "train.learning_rate": 1e-5,
        "train.checkpoint_every_steps": 4,
        "train.seed": seed,
        "start.batch_groups": BATCH_GROUPS,
        "start.max_staleness": LIMIT,
        "cluster.hang_timeout_s": 10,
        "cluster.timeout_s": 120,
    }
    run = WatchedRun(folder, rows, script, keys, example="tool-use", code=ENVIRONMENT)
    injected, broken = [], []
    try:
        for number, kind in enumerate(kinds):
            wait(run, lambda number=number: run.step() > (number + 0.5) * STEPS_A_FAULT)
            if not run.running:
                break
            injected.append(Fault(kind, "any", 0))
            broken += _inject(run, kind)
        wait(run, lambda: run.step() > (len(kinds) + 1) * STEPS_A_FAULT)
        started = run.descendants()
        for runner in run.workers("runner"):  # in the tests it starts warm, and so is no descendant of the driver
            started += [runner, *runner.children(recursive=True)]
        wait(run, lambda: False)
        summary = run.summary()
    finally:
        run.process.kill()
    events = [Counter(file.read_text().split()) for file in folder.glob("events-*")]
    laws = {
        "each score is that of its own episode": all(
            each["reward"] == (zlib.crc32(each["response"].encode()) % 100 + len(each["messages"])) / 100
            for each in run.records("samples")
        ),
        "every environment is closed, unless its process was killed": all(
            each["made"] == each["closed"] or each["killed"] for each in events
        ),
        "no process outlives the driver": not survivors(started),
    }
    recoveries = [(each["what"], each["recovery_s"]) for each in run.records("faults") if each["recovery_s"]]
    return Outcome(injected, broken + broken_laws(run, summary, rows, laws), recoveries)


def _inject(run: WatchedRun, kind: str) -> list[str]:
    if kind in IN_THE_ENVIRONMENT:
        order = run.folder / f"fault-{kind}"
        order.touch()
        wait(run, lambda: not order.exists())
        return []
    with contextlib.suppress(psutil.NoSuchProcess):
        if kind in STOPS:
            broken = stop(run, kind)
            resume(run)
            return broken
        if kind == "freeze-host":
            _freeze_a_host(run)
            return []
        for newest in run.workers("slot" if kind == "kill" else "runner")[-1:]:
            newest.send_signal(signal.SIGSTOP if kind == "freeze-runner" else signal.SIGKILL)
    return []


def _freeze_a_host(run: WatchedRun) -> None:
    """The run will kill it, so its environments are excused from being closed."""
    host = next(filter(_is_host, run.descendants()), None)
    if host:
        with (run.folder / f"events-{host.pid}").open("a") as events:
            print("killed", file=events)
        host.suspend()


def _is_host(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return HOST_MODULE in process.cmdline()
    return False


def main(folder: Path, runs: Annotated[int, Argument()] = 2) -> None:
    for seed in range(runs):
        outcome = survive(folder.resolve() / f"seed-{seed}", random.Random(seed).sample(KINDS, len(KINDS)), seed)
        print(f"seed {seed}: {len(outcome.injected)} faults; broken: {outcome.broken_laws or 'nothing'}")
        runners_s = [f"{seconds:.1f}" for what, seconds in outcome.recoveries if what.startswith("runner")]
        print(f"  seconds to replace a runner: {', '.join(runners_s)}", flush=True)


if __name__ == "__main__":
    run_command(__doc__, main)
