"""Writing a run's metrics for TensorBoard."""

import importlib
import time
from collections.abc import Mapping
from pathlib import Path


class EventLog:
    """A new event file in `folder`. It hides what earlier files logged from `first_step` on.

    It writes in the caller's thread. torch's writer has a thread of its own, which prints a
    traceback when the disk is full.
    """

    def __init__(self, folder: Path, first_step: int) -> None:
        self._event_pb2 = importlib.import_module("tensorboard.compat.proto.event_pb2")
        self._record_writer = importlib.import_module("tensorboard.summary.writer.record_writer")
        # TensorBoard reads the files in the order of their names.
        seconds, nanoseconds = divmod(time.time_ns(), 10**9)
        self._file = folder / f"events.out.tfevents.{seconds}.{nanoseconds:09}"
        folder.mkdir(exist_ok=True)
        self._append_event(file_version="brain.Event:2")
        self._append_event(step=first_step, session_log={"status": "START"})

    def add(self, scalars: Mapping[str, float], step: int) -> None:
        values = [{"tag": name, "simple_value": value} for name, value in scalars.items()]
        self._append_event(step=step, summary={"value": values})

    def _append_event(self, **fields: object) -> None:
        event = self._event_pb2.Event(wall_time=time.time(), **fields)
        with open(self._file, "ab") as file:
            self._record_writer.RecordWriter(file).write(event.SerializeToString())
