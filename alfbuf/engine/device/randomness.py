"""Random numbers in two operations a call, from a state that a CUDA graph can advance.

Both generators here multiply by a constant, modulo 2**64. One gives each call a seed. The other
goes on from that seed, and a table of its constant's powers gives all its numbers at once. The
constants are from Steele and Vigna, "Computationally easy, spectrally good multipliers for
congruential pseudorandom number generators". The high bits of such numbers are the good ones.
"""

import numpy as np
import torch

from alfbuf.engine.device.constants import Constants
from alfbuf.store import tensors

NEXT_CALL = 0xD1342543DE82EF95
_NEXT_NUMBER = 0xF1357AEA2E62A9C5


def _signed(word: int) -> int:
    return (word + 2**63) % 2**64 - 2**63


class Generator:
    """A buffer's generator, on its device.

    Attributes:
        words: int64 ``[2]``: the next call's seed, and the count of calls.
    """

    def __init__(self, constants: Constants) -> None:
        self._constants = constants
        self.words = torch.zeros(2, dtype=torch.int64, device=constants.device)
        self._seed = self.words[:1]
        self._factors = constants.integers((_signed(NEXT_CALL), 1))
        self._terms = constants.integers((0, 1))

    def go_to(self, key: int, calls: int) -> None:
        """Takes the state that `key` leads to after that many calls."""
        seed = (key | 1) * pow(NEXT_CALL, calls, 2**64)
        words = np.array([_signed(seed), _signed(calls)], np.int64)
        self.words.copy_(tensors.upload(words, torch.int64, self._constants.device))

    def next_call(self, count: int) -> torch.Tensor:
        """`count` numbers, spread evenly over all of int64."""
        numbers = self._constants.prefix("multipliers", count, self._multipliers) * self._seed
        torch.addcmul(self._terms, self.words, self._factors, out=self.words)
        return numbers

    def fractions(self, numbers: torch.Tensor) -> torch.Tensor:
        """Such numbers as floats that are more than 0 and less than 1, even after rounding."""
        real = self._constants.real
        width = 1 - 2 * torch.finfo(real).eps
        return torch.add(self._constants.scalar(0.5, real), numbers, alpha=width * 2.0**-64)

    def _multipliers(self, count: int) -> torch.Tensor:
        return self.words.new_full((count,), _signed(_NEXT_NUMBER)).cumprod(0)


def below(numbers: torch.Tensor, limits: torch.Tensor) -> torch.Tensor:
    """Such numbers as integers from 0 up to `limits`, which must be at least 1."""
    return (numbers ^ (numbers >> 32)) % limits
