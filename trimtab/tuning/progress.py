"""Shows how far a search has come, and the time left until all of its stages are done."""

import contextlib
import threading
import time
from collections.abc import Iterator
from typing import NamedTuple

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from trimtab.monitoring.formatting import duration

LINES_A_STAGE = 10


class Stage(NamedTuple):
    items: int
    runs_each: float
    """The work in each of its items, as a number of ordinary runs."""


class Stages:
    """A terminal gets bars, and a log gets up to ten lines for each stage."""

    def __init__(self, bars: Progress, stages: dict[str, Stage]) -> None:
        self._bars = bars
        self._stages = stages
        self._done = dict.fromkeys(stages, 0)
        self._tasks = {
            title: bars.add_task(title, total=each.items, left="") for title, each in stages.items() if each.items
        }
        self._started = time.monotonic()
        self._runs = 0.0
        self._lock = threading.Lock()

    def say(self, text: str) -> None:
        self._bars.console.print(text)

    def extend(self, title: str, count: int) -> None:
        self._stages[title] = self._stages[title]._replace(items=self._stages[title].items + count)

    def advance(self, title: str) -> None:
        with self._lock:
            self._done[title] += 1
            done = self._done[title]
            total, runs_each = self._stages[title]
            self._runs += runs_each
            left = f"about {duration(self._left_s())} left in all"
            for name, task in self._tasks.items():
                shown_left = left if name == title else ""
                self._bars.update(task, completed=self._done[name], total=self._stages[name].items, left=shown_left)
            line_is_due = done * LINES_A_STAGE // total > (done - 1) * LINES_A_STAGE // total
            if line_is_due and not self._bars.console.is_terminal:
                self.say(f"{title}: {done} of {total}, {left}")

    def _left_s(self) -> float:
        runs = sum(max(0, each.items - self._done[name]) * each.runs_each for name, each in self._stages.items())
        return (time.monotonic() - self._started) * runs / self._runs


@contextlib.contextmanager
def shown(stages: dict[str, Stage]) -> Iterator[Stages]:
    console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
    columns = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TextColumn("{task.fields[left]}")
    with Progress(*columns, console=console, transient=True) as bars:
        yield Stages(bars, stages)
