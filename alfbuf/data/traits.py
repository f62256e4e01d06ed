"""What those who draw from a buffer need to know of it."""

import dataclasses
from typing import Any

import torch

from alfbuf.replay import Prioritized, Recent
from alfbuf.replay.batch_info import BatchInfo

INFO_FIELDS = tuple(field.name for field in dataclasses.fields(BatchInfo))


def output_device(buffer: Any) -> torch.device:
    """Where a buffer's batches go."""
    device: torch.device = buffer._output or buffer.device
    return device


def takes_priorities(selector: Any) -> bool:
    if isinstance(selector, Recent):
        return takes_priorities(selector.base)
    return isinstance(selector, Prioritized)
