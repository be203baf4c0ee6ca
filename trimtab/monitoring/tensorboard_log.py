"""Writes a run's records as TensorBoard events."""

import textwrap
import time
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.event_file_writer import EventFileWriter

from trimtab.monitoring.readings import describe_alarm, describe_change, readings
from trimtab.records.decision_record import DecisionRecord
from trimtab.records.step_record import StepRecord

FLUSH_EVERY_S = 1


class TensorBoardLog:
    def __init__(self, folder: Path) -> None:
        self.place = str(folder / "tensorboard")
        self._writer = EventFileWriter(self.place, flush_secs=FLUSH_EVERY_S)
        self._last_step: int | None = None
        self._alarm: str | None = None

    def step(self, record: StepRecord) -> None:
        step = record.step
        if self._last_step is None or step <= self._last_step:
            # A START event makes TensorBoard drop its data from this step on, which a crash or a recovery undid.
            self._writer.add_event(Event(wall_time=time.time(), step=step, session_log={"status": SessionLog.START}))
        self._last_step = step
        event = Event(wall_time=time.time(), step=step)  # one event for all values is much cheaper than one for each
        for name, value in readings(record).items():
            event.summary.value.add(tag=name, simple_value=value)
        self._writer.add_event(event)
        alarm = describe_alarm(record)
        if alarm and record.alarm != self._alarm:
            self._add_text("alarms", step, alarm)
        self._alarm = record.alarm

    def decision(self, record: DecisionRecord) -> None:
        if change := describe_change(record):
            self._add_text("changes", record.step, change)

    def close(self) -> None:
        self._writer.close()

    def _add_text(self, tag: str, step: int, text: str) -> None:
        summary = text_pb(tag, textwrap.indent(text, "    "))  # indented, or it would be read as Markdown
        self._writer.add_event(Event(wall_time=time.time(), step=step, summary=summary))
