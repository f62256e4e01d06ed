"""Reinforcement-learning experience for PyTorch: fast, shared, and saved with the model."""

import importlib
from types import ModuleType

from alfbuf import nest
from alfbuf.buffers.data_buffer import DataBuffer
from alfbuf.buffers.passes import Pass
from alfbuf.buffers.queue import Queue
from alfbuf.buffers.ring_buffer import RingBuffer
from alfbuf.buffers.statistics import FieldStatistics
from alfbuf.byte_specs import CompressedSpec, RaggedSpec, TextSpec
from alfbuf.files.loading import load
from alfbuf.ragged import Ragged
from alfbuf.replay.batch_info import BatchInfo
from alfbuf.replay.reader import Reader
from alfbuf.replay.replay_buffer import ReplayBuffer
from alfbuf.specs import BoundedTensorSpec, TensorSpec, spec_like

__all__ = [
    "BatchInfo",
    "BoundedTensorSpec",
    "CompressedSpec",
    "DataBuffer",
    "FieldStatistics",
    "Pass",
    "Queue",
    "Ragged",
    "RaggedSpec",
    "Reader",
    "ReplayBuffer",
    "RingBuffer",
    "TensorSpec",
    "TextSpec",
    "load",
    "nest",
    "spec_like",
]


def __getattr__(name: str) -> ModuleType:
    """Imports `alfbuf.data` at its first use, since most programs need none of it."""
    if name != "data":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module("alfbuf.data")
