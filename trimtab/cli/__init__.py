"""The `trimtab` command. Heavy imports come late, so that `--help` is instant and bad input fails fast."""

import io
import os
import sys
from typing import Annotated

import typer

from trimtab import __version__
from trimtab.cli.planning import calibrate, compare, plan, simulate
from trimtab.cli.reporting import advise, report
from trimtab.cli.training import bench, evaluate, export, import_job, init, run, score
from trimtab.cli.tuning import tune
from trimtab.config.study_address import take_password_off_command_line
from trimtab.own_packages import prefer_own_packages

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command()(init)
app.command("import")(import_job)
app.command()(run)
app.command("eval")(evaluate)
for command in (score, export, bench, plan, calibrate, simulate, compare, tune, report, advise):
    app.command()(command)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"trimtab {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Asynchronous RL for language models that tunes the run while it goes."""


def main() -> None:
    prefer_own_packages()
    take_password_off_command_line()
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a prompt may have characters that can't be encoded
    app(prog_name="trimtab")
