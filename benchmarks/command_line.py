"""The command line of a benchmark, made from its functions' signatures."""

from collections.abc import Callable

import typer


def run_command(description: str | None, *parts: Callable[..., None]) -> None:
    """Call the only part, or the one that the first argument names."""
    app = typer.Typer(help=description, add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
    for part in parts:
        app.command(part.__name__, help=description if len(parts) == 1 else None)(part)
    app()
