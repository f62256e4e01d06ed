"""Random numbers that take two operations a call, from a state that a CUDA graph can advance.

There are two multiplicative congruential generators here, modulo 2**64. The first gives each call a
seed. The second goes on from that seed, and a table of its multiplier's powers gives all its
numbers at once. The multipliers are from Steele and Vigna, "Computationally easy, spectrally good
multipliers for congruential pseudorandom number generators". Only the high bits of such numbers
are of good quality.
"""

import numpy as np
import torch

from alfbuf.engine.device.constants import Constants
from alfbuf.store import tensors

CALL_MULTIPLIER = 0xD1342543DE82EF95
_NUMBER_MULTIPLIER = 0xF1357AEA2E62A9C5


def as_int64(word: int) -> int:
    """Returns the signed number that has the lowest 64 bits of `word`."""
    return (word + 2**63) % 2**64 - 2**63


class Generator:
    """A buffer's random number generator, on its device.

    Attributes:
        words: int64 ``[2]``: the seed of the next call, and the count of calls so far.
    """

    def __init__(self, constants: Constants) -> None:
        self._constants = constants
        self.words = torch.zeros(2, dtype=torch.int64, device=constants.device)
        self._seed = self.words[:1]
        # `words * factors + terms` advances both the seed and the count in one operation.
        self._factors = constants.integers((as_int64(CALL_MULTIPLIER), 1))
        self._terms = constants.integers((0, 1))

    def set_state(self, key: int, calls: int) -> None:
        """Takes the state that a generator seeded with `key` has after that many calls."""
        seed = (key | 1) * pow(CALL_MULTIPLIER, calls, 2**64)  # The seed has to be odd.
        words = np.array([as_int64(seed), as_int64(calls)], np.int64)
        self.words.copy_(tensors.upload(words, torch.int64, self._constants.device))

    def next_call(self, count: int) -> torch.Tensor:
        """Advances the state, and returns `count` numbers that are spread over all of int64."""
        numbers = self._constants.prefix("multipliers", count, self._multipliers) * self._seed
        torch.addcmul(self._terms, self.words, self._factors, out=self.words)
        return numbers

    def fractions(self, numbers: torch.Tensor) -> torch.Tensor:
        """Maps numbers from `next_call` to floats strictly between 0 and 1, even after rounding."""
        real = self._constants.real
        width = 1 - 2 * torch.finfo(real).eps
        return torch.add(self._constants.scalar(0.5, real), numbers, alpha=width * 2.0**-64)

    def _multipliers(self, count: int) -> torch.Tensor:
        return self.words.new_full((count,), as_int64(_NUMBER_MULTIPLIER)).cumprod(0)


def below(numbers: torch.Tensor, limits: torch.Tensor) -> torch.Tensor:
    """Maps numbers from `Generator.next_call` to integers from 0 up to `limits`, which are >= 1."""
    return (numbers ^ (numbers >> 32)) % limits  # The XOR mixes the good high bits into the low.
