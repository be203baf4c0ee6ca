"""What an agent's endpoint costs: `python -m benchmarks.endpoint PART [FOLDER]`.

`latency` times calls that the model answers at once, with 1,000 episodes in flight. `speed FOLDER` runs the tool-use
example's task as an agent and under `tools`; finished runs in FOLDER are kept and reused. Run nothing else meanwhile.
"""

import asyncio
import os
from itertools import product
from pathlib import Path

import numpy as np

from benchmarks.command_line import run_command
from benchmarks.runs import EXAMPLES, JOBS, run_once
from benchmarks.tables import print_table
from trimtab.config.job import load_job
from trimtab.config.job_data import load_training_data
from trimtab.data.dataset import Dataset
from trimtab.data.model_files import read_model_info
from trimtab.episodes.runner import Problem
from trimtab.episodes.turns import Ask, Reply
from trimtab.preflight.environment_trial import Rehearsal, rehearsal

EXAMPLE = EXAMPLES / "tool-use"
IN_FLIGHT = 1000
GROUP_SIZE = 8
TOOL_S = (1, 10)
RUN_S = 60
FIXED = {"start.episodes": IN_FLIGHT, "start.max_staleness": 8, "start.batch_groups": 16, "start.concurrency": 256}


async def _timed_group(trial: Rehearsal, dataset: Dataset, number: int) -> list[float]:
    runner = trial.runner
    reply = runner.tokens.tokenizer.encode("7</turn>")
    events = await runner.begin(number, Problem.of(dataset, 0), GROUP_SIZE)
    playing = GROUP_SIZE
    while True:
        for event in events:
            if isinstance(event, Ask):
                await runner.reply(number, Reply(event.episode, event.segment, reply, [0.0] * len(reply), False))
            else:
                playing -= 1
        if not playing:
            return (await trial.score_in_parts(dataset, 0, [""] * GROUP_SIZE, None, "", number)).rewards
        events = await runner.events(number)


async def _call_times() -> list[list[float]]:
    job = load_job(EXAMPLE / "agent.toml", [f"environment.agent={JOBS}/timed_agent.py:run"])
    dataset = load_training_data(job)
    async with rehearsal(job, read_model_info(job.model.name)) as trial:
        return await asyncio.gather(*(_timed_group(trial, dataset, n) for n in range(IN_FLIGHT // GROUP_SIZE)))


def latency() -> None:
    """Time a call's whole round trip, from a bare HTTP client in the agent's host."""
    shares = 50, 90, 99
    print_table(
        ["percentile", "ms"], zip(shares, 1000 * np.percentile(asyncio.run(_call_times()), shares), strict=True)
    )


def speed(folder: Path) -> None:
    """Count the groups trained a second after the first 20 s, with fixed settings and a rate too low to learn."""
    rows = []
    for tool_s, job in product(TOOL_S, ("job", "agent")):
        os.environ["BOXES_LOOK_S"] = str(tool_s)
        keys = FIXED | {"train.learning_rate": 1e-9, "train.max_time_s": RUN_S, "train.max_groups": 10**6}
        run = run_once(EXAMPLE / f"{job}.toml", folder / f"{job}-{tool_s}", keys, policy="static")
        first, *later = (step for step in run.steps if step.time_s > 20)
        rows.append([tool_s, job, sum(len(step.prompt_ids) for step in later) / (run.seconds - first.time_s)])
    print_table(["the tool's seconds", "job file", "groups a second"], rows)


if __name__ == "__main__":
    run_command(__doc__, latency, speed)
