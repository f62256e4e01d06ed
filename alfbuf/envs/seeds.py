"""Seeds for envs, policies and the processes that run them."""

import os
import random

import numpy as np
import torch
import torch.distributed


def given_or_random_seed(seed: int | None) -> int:
    """Returns `seed`. For None it draws a seed from torch, so ``torch.manual_seed`` fixes it."""
    if seed is not None:
        return seed
    return int(torch.randint(2**62, (), device="cpu"))


def derive_seed(*parts: int) -> int:
    """Mixes some numbers into one seed below 2**62. Different numbers give unrelated seeds."""
    random_bits = np.random.SeedSequence(parts).generate_state(1, np.uint64)[0]
    return int(random_bits) >> 2


def is_distributed() -> bool:
    """Whether this process has joined a process group of torch.distributed."""
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def current_rank() -> int | None:
    """Returns this process's rank in torch.distributed, or else torchrun's, or else None."""
    if is_distributed():
        return torch.distributed.get_rank()
    from_torchrun = os.environ.get("RANK", "")
    return int(from_torchrun) if from_torchrun.isdecimal() else None


def seed_of_this_rank(seed: int) -> int:
    """Returns `seed` on rank 0 or without ranks. Every other rank derives a seed of its own."""
    rank = current_rank()
    return derive_seed(seed, rank) if rank else seed


def seed_process(seed: int) -> None:
    """Seeds the global generators, from which policies and envs may draw."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)
