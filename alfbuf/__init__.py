"""Reinforcement-learning experience for PyTorch: fast, shared, and saved with the model."""

from alfbuf import nest
from alfbuf.buffers.data_buffer import DataBuffer
from alfbuf.buffers.passes import Pass
from alfbuf.buffers.queue import Queue
from alfbuf.buffers.ring_buffer import RingBuffer
from alfbuf.buffers.statistics import FieldStatistics
from alfbuf.byte_specs import CompressedSpec, RaggedSpec, TextSpec
from alfbuf.data.files import load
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
