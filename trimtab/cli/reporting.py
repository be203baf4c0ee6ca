"""The `report` and `advise` commands."""

import signal
import sys
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from trimtab.cli.common import AsJson, answer

MOST_GPUS = 1_000_000


def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Run folders. Several are compared.")],
    out: Annotated[Path, typer.Option(metavar="FILE.html", help="The page to write.")] = Path("trimtab-report.html"),
    as_json: AsJson = False,
) -> None:
    """Write a self-contained HTML report on one run, or on several side by side."""
    from trimtab.report import command

    answer(lambda: command.report(runs, out), command.describe, as_json)


def advise(
    sources: Annotated[list[str], typer.Argument(metavar="LOG_OR_URL...")],
    trainers: Annotated[int | None, typer.Option(min=1, max=MOST_GPUS, metavar="N", help="GPUs that train.")] = None,
    samplers: Annotated[
        int | None, typer.Option(min=0, max=MOST_GPUS, metavar="N", help="GPUs that only sample.")
    ] = None,
    last: Annotated[int | None, typer.Option(min=1, metavar="N", help="Use only the log's last N steps.")] = None,
    follow: Annotated[bool, typer.Option("--follow", help="Keep watching and reporting, until Ctrl-C.")] = False,
    seconds: Annotated[
        float | None, typer.Option(min=0, metavar="S", help="Watch for this long. Default for URLs: 20.")
    ] = None,
    interval: Annotated[float, typer.Option(min=0.05, max=3600, metavar="S", help="Seconds between polls.")] = 1.0,
    as_json: AsJson = False,
) -> None:
    """Advise on a job of verl, TRL, slime or another framework from its log, or on vLLM servers from their /metrics."""
    from trimtab.advise import commands, words
    from trimtab.advise.advice import Hints

    if follow:
        for stop in (signal.SIGINT, signal.SIGTERM):  # a script's background job starts with SIGINT ignored
            signal.signal(stop, signal.default_int_handler)
    hints = Hints(trainers, samplers, last)
    show = partial(print, file=sys.stderr if as_json else sys.stdout, flush=True)
    answer(lambda: commands.advise(sources, hints, follow, seconds, interval, show), words.report, as_json)
