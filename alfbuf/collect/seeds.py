"""Seeds for envs, policies and the processes that run them."""

import random

import numpy as np
import torch


def given_or_drawn(seed: int | None) -> int:
    """`seed`, or else one that follows ``torch.manual_seed``."""
    return int(torch.randint(2**62, (), device="cpu")) if seed is None else seed


def derive_seed(*parts: int) -> int:
    return int(np.random.SeedSequence(parts).generate_state(1, np.uint64)[0] >> np.uint64(2))


def seed_process(seed: int) -> None:
    """Seeds the global generators, from which policies and envs may draw."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)
