"""Markdown tables, as the docs show them."""

from collections.abc import Iterable, Sequence
from itertools import chain


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print()
    for row in chain([header, ["---"] * len(header)], rows):
        print(
            "| " + " | ".join(f"{cell:.3f}" if isinstance(cell, float) else str(cell) for cell in row) + " |",
            flush=True,
        )
    print(flush=True)
