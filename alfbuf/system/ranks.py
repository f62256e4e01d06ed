"""This process's place in a job of several ranks."""

import os

import torch.distributed


def rank_in_group() -> int | None:
    """Returns the rank in torch's default process group, or None unless that has several ranks."""
    group = torch.distributed
    if group.is_available() and group.is_initialized() and group.get_world_size() > 1:
        return int(group.get_rank())
    return None


def rank_in_job() -> int | None:
    """Returns the rank in the process group, or before there is one, the rank that torchrun set.

    It is None in a job of one process.
    """
    rank = rank_in_group()
    if rank is not None:
        return rank
    announced = os.environ.get("RANK", "")
    has_peers = os.environ.get("WORLD_SIZE", "1") != "1"
    return int(announced) if has_peers and announced.isdecimal() else None
