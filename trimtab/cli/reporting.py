"""The `report` command."""

from pathlib import Path
from typing import Annotated

import typer

from trimtab.cli.common import AsJson, answer


def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Run folders. Several are compared.")],
    out: Annotated[Path, typer.Option(metavar="FILE.html", help="The page to write.")] = Path("trimtab-report.html"),
    as_json: AsJson = False,
) -> None:
    """Write a self-contained HTML report on one run, or on several side by side."""
    from trimtab.report import command

    answer(lambda: command.report(runs, out), command.describe, as_json)
