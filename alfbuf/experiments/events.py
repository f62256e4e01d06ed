"""A run's metrics for TensorBoard."""

import importlib
import time
from pathlib import Path
from typing import Any


class EventLog:
    """One event file in `folder`, which voids what earlier ones logged from `first_step` on.

    It writes in the caller's thread. torch's writer has a thread of its own, which prints a
    traceback when the disk is full.
    """

    def __init__(self, folder: Path, first_step: int) -> None:
        self._protos = importlib.import_module("tensorboard.compat.proto.event_pb2")
        self._records = importlib.import_module("tensorboard.summary.writer.record_writer")
        # TensorBoard reads the files in the order of their names.
        self._file = folder / "events.out.tfevents.{}.{:09}".format(*divmod(time.time_ns(), 10**9))
        folder.mkdir(exist_ok=True)
        self._append(file_version="brain.Event:2")
        self._append(step=first_step, session_log={"status": "START"})

    def add(self, row: dict[str, float], step: int) -> None:
        values = [{"tag": name, "simple_value": value} for name, value in row.items()]
        self._append(step=step, summary={"value": values})

    def _append(self, **fields: Any) -> None:
        event = self._protos.Event(wall_time=time.time(), **fields)
        with open(self._file, "ab") as file:
            self._records.RecordWriter(file).write(event.SerializeToString())
