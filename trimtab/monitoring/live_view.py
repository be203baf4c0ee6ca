"""Keeps the run's status at the foot of a terminal, with other lines scrolling above it.

All drawing happens on a separate thread, so a frozen or slow terminal doesn't delay a step, and the cost doesn't grow
with the number of steps a second.
"""

import threading
from collections import deque

from rich.console import Console
from rich.live import Live
from rich.segment import Segments
from rich.text import Text

from trimtab.monitoring.isolation import Fuse
from trimtab.monitoring.status import Status

REDRAW_EVERY_S = 1.0
BACKLOG_LINES = 10_000
MARGIN = 3
"""Columns left free for the ^C that a terminal echoes. If the ^C wrapped, a line of the view would stay behind."""


class LiveView:
    def __init__(self, console: Console, status: Status) -> None:
        self._console = console
        self._status = status
        self._waiting: deque[Text] = deque(maxlen=BACKLOG_LINES)
        self._fuse = Fuse("the live view", lambda text: self.add(Text(text)))
        self._closed = threading.Event()
        self._live = Live(console=console, auto_refresh=False, transient=True, vertical_overflow="crop")
        self._live.start()
        console.show_cursor()  # a run that is killed or suspended can't restore a hidden cursor
        self._thread = threading.Thread(target=self._keep_drawing, name="trimtab-view", daemon=True)
        self._thread.start()

    def add(self, line: Text) -> None:
        self._waiting.append(line)

    def close(self) -> None:
        """Erases the view, and prints the lines that are still waiting."""
        self._closed.set()
        self._thread.join()
        self._live.update("")
        self._live.stop()
        self._print_waiting()

    def _keep_drawing(self) -> None:
        self._draw()
        while not self._closed.wait(REDRAW_EVERY_S):
            self._draw()

    def _draw(self) -> None:
        with self._fuse:
            options = self._console.options
            lines = self._status.lines(options.max_width - MARGIN, options.ascii_only)
            # The lines already fit. Passing segments skips rich's layout, which would be most of a redraw's cost.
            self._live.update(Segments(part for line in lines for part in line.render(self._console, end="\n")))
        with self._console:  # buffers everything into one write, so that nothing flickers
            self._print_waiting()
            self._live.refresh()

    def _print_waiting(self) -> None:
        if lines := [self._waiting.popleft() for _ in range(len(self._waiting))]:
            self._console.print(Text("\n").join(lines))
