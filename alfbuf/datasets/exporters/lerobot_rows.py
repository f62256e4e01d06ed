"""Reading the steps of a buffer's episodes, a few megabytes at a time."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from alfbuf.byte_specs import TextSpec
from alfbuf.engine.interface import Engine
from alfbuf.engine.reading import read_as_written, read_rows
from alfbuf.store.index import Runs
from alfbuf.store.objects import as_texts
from alfbuf.store.tensors import as_array
from alfbuf.system.memory import Array


class Steps(NamedTuple):
    """The steps of an episode, or some of them. Hold the buffer's lock while you read."""

    engine: Engine
    env: int
    positions: Array

    def in_chunks(self, row_bytes: int) -> Iterator["Steps"]:
        for _, positions in Runs(self.positions[:1], self.positions[-1:] + 1).in_chunks(row_bytes):
            yield self._replace(positions=positions)

    def spread(self, count: int) -> "Steps":
        """At most `count` of them, evenly apart."""
        indices = np.linspace(0, len(self.positions) - 1, count).round().astype(np.int64)
        return self._replace(positions=self.positions[np.unique(indices)])

    def values(self, path: str) -> Array:
        """``[steps, *shape]``. Text is an array of `str`, and bfloat16 becomes float32."""
        record = self.engine.store.record
        env = np.array(self.env, np.int64)
        (values,) = read_rows(self.engine, [record.indices[path]], env, self.positions)
        if isinstance(record.spec_at(path), TextSpec):
            return np.array(as_texts(as_array(values)), object)
        return as_array(values.float() if values.dtype is torch.bfloat16 else values)

    def encoded(self, path: str) -> Array:
        """The stored values of a field of images or of video, as objects ``[steps]``."""
        record = self.engine.store.record
        env = np.array(self.env, np.int64)
        spec = record.spec_at(path)
        return read_as_written(self.engine, record.indices[path], env, self.positions, spec)
