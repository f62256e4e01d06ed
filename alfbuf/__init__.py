"""Reinforcement-learning experience for PyTorch: fast, shared, and saved with the model."""

from alfbuf import nest
from alfbuf.buffers.data_buffer import DataBuffer
from alfbuf.buffers.queue import Queue
from alfbuf.buffers.ring_buffer import RingBuffer
from alfbuf.byte_specs import CompressedSpec, Ragged, RaggedSpec, TextSpec
from alfbuf.data.files import load
from alfbuf.replay.batch_info import BatchInfo
from alfbuf.replay.replay_buffer import ReplayBuffer
from alfbuf.specs import BoundedTensorSpec, TensorSpec, spec_like

__all__ = [
    "BatchInfo",
    "BoundedTensorSpec",
    "CompressedSpec",
    "DataBuffer",
    "Queue",
    "Ragged",
    "RaggedSpec",
    "ReplayBuffer",
    "RingBuffer",
    "TensorSpec",
    "TextSpec",
    "load",
    "nest",
    "spec_like",
]
