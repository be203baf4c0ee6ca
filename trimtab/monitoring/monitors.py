"""Combines the monitors of a job's `[monitor]` section into one listener. A library is imported only if needed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trimtab.config.job import Monitor
from trimtab.errors import InputError
from trimtab.monitoring.isolation import Background, Fuse, Sink
from trimtab.records.decision_record import DecisionRecord
from trimtab.records.step_record import StepRecord

if TYPE_CHECKING:
    from trimtab.monitoring.server import MetricsServer
    from trimtab.monitoring.tensorboard_log import TensorBoardLog
    from trimtab.monitoring.wandb_log import WandbLog


class Monitors:
    def __init__(self, settings: Monitor, say: Callable[[str], None]) -> None:
        """Raises InputError for a missing extra or an unavailable port. No other method raises."""
        self._settings = settings
        self._say = say
        self._sinks: list[tuple[Sink, Fuse]] = []
        self._server: MetricsServer | None = None
        if settings.tensorboard:
            with _needing("tensorboard"):
                import_module("trimtab.monitoring.tensorboard_log")
        if settings.wandb:
            from trimtab.monitoring import wandb_log

            with _needing("wandb"):
                wandb_log.prepare()
        if settings.port is not None:
            from trimtab.monitoring import server

            fuse = Fuse("/metrics", say)
            self._server = server.MetricsServer(settings.host, settings.port, fuse)
            self._sinks.append((self._server, fuse))

    def start(self, folder: Path, config: dict[str, Any]) -> None:
        """Starts logging for the run in `folder`. `config` is the run's settings, for trackers that show them."""
        if self._server:
            self._server.run = folder.name
            self._say(f"Serving {self._server.url}")
        if self._settings.tensorboard:
            from trimtab.monitoring.tensorboard_log import TensorBoardLog

            self._open("TensorBoard", lambda: TensorBoardLog(folder))
        if project := self._settings.wandb:
            from trimtab.monitoring.wandb_log import WandbLog

            self._open("Weights & Biases", lambda: WandbLog(project, folder, config))

    def step(self, record: StepRecord) -> None:
        for sink, fuse in self._sinks:
            with fuse:
                sink.step(record)

    def decision(self, record: DecisionRecord) -> None:
        for sink, fuse in self._sinks:
            with fuse:
                sink.decision(record)

    def close(self) -> None:
        """Frees the port, and waits a limited time for the logs. It is safe to call twice, or without `start`."""
        while self._sinks:
            sink, fuse = self._sinks.pop()
            with fuse:
                sink.close()

    def _open(self, name: str, open_log: Callable[[], "TensorBoardLog | WandbLog"]) -> None:
        fuse = Fuse(f"{name} logging", self._say)
        with fuse:
            log = open_log()
            self._sinks.append((Background(log, fuse), fuse))
            self._say(f"Logging to {name}: {log.place}")


@contextmanager
def _needing(extra: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise InputError(
            f"monitor.{extra} is set, but {extra} can't be imported ({error}); install Trimtab with that extra"
        ) from error
    except Exception as error:
        raise InputError(f"monitor.{extra} is set, but {extra} can't start: {error}") from error
