"""The options that commands share, and how a command prints its result and exits."""

import json
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer

from trimtab.errors import InputError, RunError
from trimtab.installs import naming_what_is_missing, require_whole_product

AsJson = Annotated[bool, typer.Option("--json", help="Write one JSON object to standard output, and nothing else.")]
PolicyOption = Annotated[str, typer.Option(metavar="P", help="A policy file, or the name of a shipped policy.")]
OutFolder = Annotated[Path | None, typer.Option(metavar="DIR", help="The run folder. Default: a new one under runs/.")]
Overrides = Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a key of the file.")]

ScenarioFile = Annotated[Path, typer.Argument(metavar="SCENARIO.toml")]
Seed = Annotated[int, typer.Option(min=0, metavar="N", help="The same seed gives the same result.")]

StudyUrl = Annotated[
    str | None, typer.Option(metavar="URL", envvar="TRIMTAB_STUDY", help="An Optuna database's URL, or an SQLite file.")
]
StudyName = Annotated[str, typer.Option(metavar="NAME", help="The study's name in the database.")]

Result = dict[str, Any]
EXIT_STATUS = {"failed": 1, "interrupted": 130}
"""The exit status for a result with this `status`. Any other result gives 0, and bad input gives 2."""


def answer(work: Callable[[], Result], describe: Callable[[Result], str], as_json: bool) -> None:
    """Runs `work`, prints its result as JSON or in words, and exits with the matching status."""
    os.environ.pop("TRIMTAB_STUDY", None)  # it may contain a password, so child processes must not inherit it
    with _exit_on_error(as_json), redirect_stdout(sys.stderr), naming_what_is_missing():
        result = work()
    print(json.dumps(result, default=str) if as_json else describe(result))
    if "error" in result:
        print(f"error: {result['error']}", file=sys.stderr)
    raise typer.Exit(EXIT_STATUS.get(result.get("status", ""), 0))


def refuse_if_light(command: str, as_json: bool) -> None:
    with _exit_on_error(as_json):
        require_whole_product(f"`trimtab {command}`")


@contextmanager
def _exit_on_error(as_json: bool) -> Iterator[None]:
    try:
        yield
    except (InputError, RunError) as error:
        print(f"error: {error}", file=sys.stderr)
        if as_json:
            print(json.dumps({"error": str(error)}))
        raise typer.Exit(2 if isinstance(error, InputError) else 1) from None
