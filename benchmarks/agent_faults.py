"""Real runs with an environment under seeded faults: `python -m benchmarks.agent_faults FOLDER [RUNS]`.

Each run also moves a slot, lends the trainers and evaluates, all while episodes wait for their tool. Every seed is run
twice: with the tool in an environment, and in an agent that calls the endpoint, which ends with its runner.
"""

import contextlib
import random
import signal
import zlib
from collections import Counter
from itertools import product
from pathlib import Path
from typing import Annotated

import psutil
from typer import Argument

from benchmarks.command_line import run_command
from benchmarks.faults import BATCH_GROUPS, EPOCHS, LIMIT, Fault, Outcome, broken_laws, resume, stop, survivors, wait
from benchmarks.watched_run import WatchedRun
from trimtab.episodes.hosts.keeper import HOST_MODULE

IN_THE_ENVIRONMENT = ("raise", "nan", "hang", "die", "tool")
IN_THE_AGENT = ("silent", "garbage", "disconnect")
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
AGENT = """
import contextlib
import json

from openai import APITimeoutError, BadRequestError, OpenAI
from with_openai import LOOK

CLIENT = OpenAI(base_url="http://127.0.0.1", api_key="none yet")


def run(base_url, api_key, model, row):
    if ordered("silent"):
        return
    boxes = Faulty()
    boxes.reset(**row)
    client = CLIENT.with_options(base_url=base_url, api_key=api_key)
    request = {"model": model, "messages": row["prompt"], "tools": [{"type": "function", "function": LOOK}]}
    if ordered("garbage"):
        with contextlib.suppress(BadRequestError):
            client.chat.completions.create(model=model, messages=[{"role": "?" * 1000}])
    if ordered("disconnect"):
        with contextlib.suppress(APITimeoutError):
            client.with_options(max_retries=0).chat.completions.create(**request, timeout=0.002)
        request["extra_headers"] = {"x-stainless-retry-count": "1"}
    while (reply := client.chat.completions.create(**request).choices[0].message).tool_calls:
        seen = boxes.look(str(json.loads(reply.tool_calls[0].function.arguments).get("box")))
        request["messages"] += [reply, {"role": "tool", "content": seen}]
"""


def survive(folder: Path, kinds: list[str], seed: int, as_agent: bool = False) -> Outcome:
    rows = (len(kinds) + 2) * STEPS_A_FAULT * BATCH_GROUPS // EPOCHS
    script = [{"step": 3 * n, "trainers": 1 + n % 2, "lending": n % 2 == 1} for n in range(1, rows)]
    keys = {
        **({"environment.agent": "rewards.py:run"} if as_agent else {"environment.factory": "rewards.py:Faulty"}),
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
    code, job = (ENVIRONMENT + AGENT, "agent.toml") if as_agent else (ENVIRONMENT, "job.toml")
    run = WatchedRun(folder, rows, script, keys, example="tool-use", code=code, job=job)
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
            each["reward"] == (zlib.crc32(each["response"].encode()) % 100 + len(each["messages"]) - as_agent) / 100
            for each in run.records("samples")  # an agent's messages begin with its prompt
        ),
        "every environment is closed, unless its process was killed": all(
            as_agent or each["made"] == each["closed"] or each["killed"] for each in events
        ),
        "no retry starts a segment": not any(each.get("forked_share") for each in run.records("steps")),
        "no process outlives the driver": not survivors(started),
    }
    recoveries = [(each["what"], each["recovery_s"]) for each in run.records("faults") if each["recovery_s"]]
    return Outcome(injected, broken + broken_laws(run, summary, rows, laws), recoveries)


def _inject(run: WatchedRun, kind: str) -> list[str]:
    if kind in IN_THE_ENVIRONMENT + IN_THE_AGENT:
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
    for seed, as_agent in product(range(runs), (True, False)):
        name = f"{'agent' if as_agent else 'environment'}-{seed}"
        kinds = KINDS + IN_THE_AGENT * as_agent
        outcome = survive(folder.resolve() / name, random.Random(seed).sample(kinds, len(kinds)), seed, as_agent)
        print(f"{name}: {len(outcome.injected)} faults; broken: {outcome.broken_laws or 'nothing'}")
        runners_s = [f"{seconds:.1f}" for what, seconds in outcome.recoveries if what.startswith("runner")]
        print(f"  seconds to replace a runner: {', '.join(runners_s)}", flush=True)


if __name__ == "__main__":
    run_command(__doc__, main)
