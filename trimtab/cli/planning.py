"""The `plan`, `calibrate`, `simulate` and `compare` commands."""

import os
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from trimtab.cli import results
from trimtab.cli.common import AsJson, OutFolder, Overrides, PolicyOption, ScenarioFile, Seed, answer


def plan(
    source: Annotated[Path, typer.Argument(metavar="SCENARIO_OR_RUN", help="A scenario, a run folder or a job.")],
    overrides: Overrides = None,
    as_json: AsJson = False,
    gpus: Annotated[int | None, typer.Option(min=1, metavar="N", help="The most GPUs that you can have.")] = None,
    budget: Annotated[float | None, typer.Option(metavar="GPU_HOURS", help="Plan within this cost.")] = None,
    deadline: Annotated[float | None, typer.Option(metavar="HOURS", help="Plan within this time.")] = None,
    response_tokens: Annotated[
        float | None, typer.Option(metavar="N", help="The mean length of a job's responses, if you know it.")
    ] = None,
    equal_share: Annotated[
        float | None, typer.Option(metavar="SHARE", help="The share of a job's groups whose rewards are all equal.")
    ] = None,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the job with the best settings.")] = None,
) -> None:
    """Predict the fastest and the cheapest settings for a job, a scenario or a run, beside its own."""
    from trimtab.simulation import commands

    planning = partial(commands.plan, source, overrides or [], gpus, response_tokens, budget, deadline, equal_share)
    answer(partial(planning, out=out), results.plan, as_json)


def calibrate(
    source: Annotated[Path, typer.Argument(metavar="RUN_OR_CSV")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="Where to write the scenario or the curve.")],
    batch_column: Annotated[str, typer.Option(help="The table's column of running sequences.")] = "batch",
    latency_column: Annotated[str, typer.Option(help="The table's column of step times, in ms.")] = "latency_ms",
    kv_column: Annotated[str | None, typer.Option(help="The column of KV tokens. Default: kv_tokens.")] = None,
    as_json: AsJson = False,
) -> None:
    """Fit a scenario from a run, or a latency curve from a table."""
    from trimtab.simulation import commands

    fitting = partial(commands.calibrate, source, out, batch_column, latency_column, kv_column)
    answer(fitting, results.calibration, as_json)


def simulate(
    scenario: ScenarioFile,
    policy: PolicyOption = "default",
    seed: Seed = 0,
    out: OutFolder = None,
    overrides: Overrides = None,
    port: Annotated[int | None, typer.Option(metavar="N", help="Serve /metrics on this port.")] = None,
    host: Annotated[str | None, typer.Option(metavar="H", help="The address to serve on. Default: loopback.")] = None,
    speed: Annotated[
        float | None,
        typer.Option(metavar="X", help="Simulated seconds for each real one. Default: 60 with --port, else no limit."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Simulate one run, and write its run folder."""
    _use_one_blas_thread()
    from trimtab.simulation import commands

    run = partial(commands.simulate, scenario, overrides or [], policy, seed, out, port=port, host=host, speed=speed)
    answer(run, results.summary, as_json)


def compare(
    scenario: ScenarioFile,
    policy: PolicyOption = "default",
    seed: Seed = 0,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Simulate a policy against every baseline."""
    _use_one_blas_thread()
    from trimtab.simulation import commands

    answer(lambda: commands.compare(scenario, overrides or [], policy, seed), results.comparison, as_json)


def _use_one_blas_thread() -> None:
    """Call it before numpy loads. How a sum is split among threads changes its rounding, and so a learner's run."""
    os.environ.update(OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1")
