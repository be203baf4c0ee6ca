"""The `tune` command."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from trimtab.cli import results
from trimtab.cli.common import AsJson, StudyName, StudyUrl, answer


def tune(
    sources: Annotated[list[Path], typer.Argument(metavar="SOURCE...", help="Scenarios, run folders or job files.")],
    out: Annotated[Path, typer.Option(metavar="POLICY.toml", help="Where to write the tuned policy.")],
    policy: Annotated[str, typer.Option(metavar="P", help="The base policy: a file or a shipped name.")] = "default",
    study: StudyUrl = None,
    study_name: StudyName = "trimtab",
    trials: Annotated[int, typer.Option(min=0, metavar="N", help="Trials to add; 0 gives a warm start alone.")] = 60,
    seeds: Annotated[
        int | None, typer.Option(min=1, max=1000, metavar="N", help="Seeds per trial and source. Default: 1 to 4.")
    ] = None,
    jobs: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Trials at once. Default: the cores, or 1 with a job file.")
    ] = None,
    address: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="A Ray cluster to simulate on.")] = None,
    trial_s: Annotated[float, typer.Option(min=1, metavar="S", help="The length of each real run of a job.")] = 300,
    objective: Annotated[
        Literal["reward", "goodput", "eval"],
        typer.Option(help="How to score a real run: by its mean reward, the formula, or the job's held-out reward."),
    ] = "reward",
    as_json: AsJson = False,
) -> None:
    """Tune a policy with Optuna, over scenarios, past runs or real runs."""
    from trimtab.tuning import tune as tuning

    options = tuning.Options(policy, study, study_name, trials, seeds, jobs, address, trial_s, objective)
    answer(lambda: tuning.tune(sources, out, options), results.tuning, as_json)
