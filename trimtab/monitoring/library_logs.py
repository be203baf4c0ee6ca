"""Keeps libraries' logging and warnings off the terminal, and in a file."""

import functools
import logging
from pathlib import Path
from typing import Any


class _LogFile(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """Ignores write errors. A full disk would otherwise put a traceback on the terminal for every record."""


def send_to(path: Path) -> None:
    """Sends all logging and warnings to `path`, until the process ends or this is called again."""
    path.parent.mkdir(parents=True, exist_ok=True)
    file = _LogFile(path, encoding="utf-8", errors="backslashreplace")
    file.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    for earlier in [handler for handler in logging.root.handlers if isinstance(handler, _LogFile)]:
        logging.root.removeHandler(earlier)
        earlier.close()
    logging.root.addHandler(file)
    logging.captureWarnings(True)
    _reroute_every_record()


@functools.cache
def _reroute_every_record() -> None:
    """Removes terminal handlers whenever a record is made. Ray, torch and transformers add theirs on import."""
    make_record = logging.getLogRecordFactory()

    def rerouting(*arguments: Any, **options: Any) -> logging.LogRecord:
        record = make_record(*arguments, **options)
        _reroute(logging.getLogger(record.name))
        return record

    logging.setLogRecordFactory(rerouting)


def _reroute(logger: logging.Logger | None) -> None:
    while logger:
        for handler in list(filter(_writes_to_terminal, logger.handlers)):
            logger.removeHandler(handler)
            logger.propagate = True
        logger = logger.parent


def _writes_to_terminal(handler: logging.Handler) -> bool:
    try:
        return isinstance(handler, logging.StreamHandler) and handler.stream.fileno() in (1, 2)
    except (AttributeError, OSError, ValueError):  # the stream is not a file, or is closed
        return False
