"""This process's place in a job of several ranks."""

import os

import torch.distributed


def rank_in_group() -> int | None:
    """The rank in torch's default process group, if there is one of several processes."""
    group = torch.distributed
    if group.is_available() and group.is_initialized() and group.get_world_size() > 1:
        return int(group.get_rank())
    return None


def rank_in_job() -> int | None:
    """As `rank_in_group`, and before there is a group, the rank that torchrun has announced."""
    if (rank := rank_in_group()) is not None:
        return rank
    announced = os.environ.get("RANK", "")
    has_peers = os.environ.get("WORLD_SIZE", "1") != "1"
    return int(announced) if has_peers and announced.isdecimal() else None
