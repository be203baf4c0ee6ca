"""What monitoring costs: `python -m benchmarks.monitoring [RUN]`. Run nothing else on the machine meanwhile.

Two runs of one job differ by far more than 1%, so comparing them would show only noise. Instead, a real run's records
are played to each monitor at the pace at which they came, and the CPU time of all its threads and helper processes is
counted. That time over the wall time bounds the loss: it is what the run would lose if it stood still for all of it.
Without RUN, the quickstart is run first. Its steps are about the shortest that any job has.
"""

import contextlib
import os
import pty
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any, NamedTuple

import psutil
from typer import Argument

import trimtab
from benchmarks.command_line import run_command
from benchmarks.runs import EXAMPLES, steps_of
from benchmarks.tables import print_table
from trimtab.config.job import Monitor
from trimtab.monitoring.monitors import Monitors
from trimtab.monitoring.terminal import Terminal
from trimtab.records.decision_record import DecisionRecord
from trimtab.records.reading import read_records
from trimtab.records.step_record import StepRecord
from trimtab.scheduling.control_loop import Listener

PLAY_S = 20.5
"""Just past a multiple of the 5 s between scrapes and between writes, so that no step goes unpaid for."""
SCRAPER = """
import sys, time, urllib.request
request = urllib.request.Request(f"http://127.0.0.1:{sys.argv[1]}/metrics", headers={"Accept-Encoding": "gzip"})
while True:
    time.sleep(2.5)
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).read()
    time.sleep(2.5)
"""

Turn = tuple[StepRecord, DecisionRecord | None]


class Cost(NamedTuple):
    cpu_s: float
    """A step's share of all CPU time, scrapes and redraws included."""
    delay_s: float
    """How long the training loop itself spent in the monitors, each step."""
    step_s: float


def cpu_s() -> float:
    helpers = [child for child in psutil.Process().children() if "wandb" in child.name()]
    return time.process_time() + sum(sum(helper.cpu_times()[:2]) for helper in helpers)


def play(turns: list[Turn], listeners: list[Listener]) -> Cost:
    started = time.perf_counter()
    cpu_before = cpu_s()
    delay_s = []
    for step, decision in turns:
        time.sleep(step.interval_s)
        entered = time.perf_counter()
        for listener in listeners:
            listener.step(step)
            if decision:
                listener.decision(decision)
        delay_s.append(time.perf_counter() - entered)
        if time.perf_counter() - started > PLAY_S:
            break
    return Cost((cpu_s() - cpu_before) / len(delay_s), fmean(delay_s), (time.perf_counter() - started) / len(delay_s))


@contextlib.contextmanager
def beside(*command: str, **options: Any) -> Iterator[None]:
    """A process that stands for Prometheus or for the user's terminal, and whose time isn't ours."""
    with subprocess.Popen(command, **options) as process:
        try:
            yield
        finally:
            process.kill()


@contextlib.contextmanager
def live_view() -> Iterator[Terminal]:
    screen, our_end = pty.openpty()
    reader = beside("cat", stdin=screen, stdout=subprocess.DEVNULL)
    with os.fdopen(our_end, "w") as stream, reader, contextlib.redirect_stderr(stream), Terminal() as terminal:
        yield terminal
    os.close(screen)


def cost(turns: list[Turn], view: bool = False, **keys: Any) -> Cost:
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        monitors = stack.enter_context(contextlib.closing(Monitors(Monitor(**keys), _show_warnings)))
        monitors.start(folder, {})
        if "port" in keys:
            stack.enter_context(beside(sys.executable, "-c", SCRAPER, str(keys["port"])))
        listeners: list[Listener] = [monitors]
        if view:
            listeners.append(stack.enter_context(live_view()))
        return play(turns, listeners)


def _show_warnings(text: str) -> None:
    if text.startswith("warning"):
        print(f"{text} These figures are void.", file=sys.__stderr__)


def main(run: Annotated[Path | None, Argument()] = None) -> None:
    os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", TERM="xterm", COLUMNS="120", LINES="40")
    with tempfile.TemporaryDirectory() as scratch:
        if run is None:
            run = Path(scratch)
            trimtab.run(EXAMPLES / "quickstart/job.toml", out=run)
        decisions = map(DecisionRecord.from_json, read_records(run / "decisions.jsonl"))
        turns = list(zip_longest(steps_of(run), decisions))[1:]
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    setups: dict[str, dict[str, Any]] = {
        "nothing (the benchmark's own cost)": {},
        "`/metrics`, scraped every 5 s": {"port": port},
        "the live view and the step lines": {"view": True},
        "TensorBoard": {"tensorboard": True},
        "Weights & Biases, offline": {"wandb": "benchmark"},
        "all four": {"port": port, "view": True, "tensorboard": True, "wandb": "benchmark"},
    }
    costs = {name: cost(turns, **keys) for name, keys in setups.items()}
    rows = [
        [name, f"{1e3 * each.delay_s:.2f} ms", f"{1e3 * each.cpu_s:.2f} ms", f"{each.cpu_s / each.step_s:.2%}"]
        for name, each in costs.items()
    ]
    print(f"A step takes {1e3 * fmean(each.step_s for each in costs.values()):.0f} ms.")
    print_table(["monitor", "in the training loop, a step", "all CPU time, a step", "share of a step"], rows)


if __name__ == "__main__":
    run_command(__doc__, main)
