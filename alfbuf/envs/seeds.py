"""Seeds for envs, policies and the processes that run them."""

import os
import random

import numpy as np
import torch
import torch.distributed


def given_or_drawn(seed: int | None) -> int:
    """`seed`, or else one that follows ``torch.manual_seed``."""
    return int(torch.randint(2**62, (), device="cpu")) if seed is None else seed


def derive_seed(*parts: int) -> int:
    return int(np.random.SeedSequence(parts).generate_state(1, np.uint64)[0] >> np.uint64(2))


def is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def current_rank() -> int | None:
    """This process's rank in torch.distributed, or the one that torchrun gave it, or None."""
    if is_distributed():
        return torch.distributed.get_rank()
    announced = os.environ.get("RANK", "")
    return int(announced) if announced.isdecimal() else None


def seed_of_this_rank(seed: int) -> int:
    """`seed` on rank 0 or without ranks, and another one on each other rank."""
    rank = current_rank()
    return derive_seed(seed, rank) if rank else seed


def seed_process(seed: int) -> None:
    """Seeds the global generators, from which policies and envs may draw."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)
