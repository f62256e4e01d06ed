"""A layout's arrays over real memory, with their lock and their random generator."""

import os
import weakref
from typing import Any

import numpy as np
import torch

from alfbuf import kernels
from alfbuf.buffers.layout import DATA, STATE, Layout
from alfbuf.errors import NoSpaceError, StateError, UnsupportedError
from alfbuf.ipc.memory import SharedMemory, private_memory
from alfbuf.kernels import tensors
from alfbuf.kernels.protocol import SEAL_AT, Array
from alfbuf.specs import CARRIERS

# The slot "signals": waiters are to give up; a queue takes no more; how many loads there were.
STOPPED, SHUT, GENERATION = range(3)
_STREAM = 2  # the word of Philox's counter that counts calls


def _overwritten_error() -> StateError:
    return StateError(
        "this buffer's tensors were overwritten with another buffer's. DistributedDataParallel "
        "does that when it broadcasts: call alfbuf.exclude_from_ddp(model) before wrapping it. "
        "So does code that copies or averages a model's buffers: give it only the networks"
    )


class Storage:
    """Attaches to a block of memory. If the block is new, call `initialize` next.

    The data may lie on an accelerator. All else is on the host.

    Attributes:
        arrays: every array on the host, by its key; bfloat16 is carried as int16.
        state: the cursors and the slots, by name; rings are flat, ``[envs * max_length]``.
        signals: that slot, for quick access.
    """

    def __init__(self, layout: Layout, device: torch.device, shared: SharedMemory | None) -> None:
        self.layout, self.device, self.shared = layout, device, shared
        self.on_host = tensors.is_host(device)
        size = layout.total_bytes if self.on_host else layout.state_bytes
        self._block = shared.array if shared else private_memory(size)
        kind = kernels.Monitor if shared else kernels.PrivateMonitor
        self.monitor: Any = kind(self._block[: layout.monitor_bytes], _overwritten_error)
        self.arrays: dict[str, Array] = {}
        self.state: dict[str, Array] = {}
        self._on_device: dict[str, torch.Tensor] = {}
        for key, place in layout.places.items():
            if key.startswith(DATA) and not self.on_host:
                self._allocate_on_device(key)
                continue
            flat = self._block[place.offset :][: place.nbytes].view(CARRIERS[place.spec.dtype])
            self.arrays[key] = flat.reshape(place.spec.shape)
            if key.startswith(STATE):
                self.state[key.removeprefix(STATE)] = flat if place.is_ring else self.arrays[key]
        self.signals = self.state["signals"].data

        words = self.state["generator"].view(np.uint64)
        self._generator_words = words.data
        self._bits = np.random.Philox(0)
        self._bits_state: Any = self._bits.state
        self._bits_state["state"] = {"counter": words[:4], "key": words[4:]}
        self._generator = np.random.Generator(self._bits)

    def initialize(self, seed: int) -> None:
        self.monitor.reset()
        self._block[SEAL_AT : SEAL_AT + 16] = np.frombuffer(os.urandom(8) * 2, np.uint8)
        for name, slot in self.layout.slots.items():
            if slot.initial:
                self.state[name][...] = slot.initial
        self.seed(seed)
        if not self.shared:
            _private.add(self)

    def seed(self, seed: int | list[int]) -> None:
        words = self.state["generator"].view(np.uint64)
        words[:4], words[4:] = 0, np.random.SeedSequence(seed).generate_state(2, np.uint64)

    def generator(self) -> np.random.Generator:
        """The random stream for one call, under the lock. `advance` moves on to the next.

        The stream's number lies in the block, so processes never repeat each other's draws, and
        a checkpoint holds it.
        """
        self._bits.state = self._bits_state
        return self._generator

    def advance(self) -> None:
        self._generator_words[_STREAM] = (self._generator_words[_STREAM] + 1) % 2**64

    def signal(self, which: int, value: int) -> None:
        with self.monitor:
            self.monitor.notify()
            self.signals[which] = value

    def alias(self, key: str) -> torch.Tensor:
        """A new tensor over an array's memory, with a storage that is its own."""
        spec = self.layout.places[key].spec
        with torch.inference_mode(False):
            if key in self._on_device:
                return self._on_device[key].detach()
            if not spec.numel:  # torch.save would find the next array at its address
                return torch.empty(spec.shape, dtype=spec.dtype, device="cpu")
            return tensors.as_tensor(self.arrays[key], spec.dtype)

    def seal(self) -> torch.Tensor:
        """A random number. If it is overwritten, every later use of the lock raises."""
        with torch.inference_mode(False):
            return torch.from_numpy(self._block[SEAL_AT : SEAL_AT + 8])

    def _allocate_on_device(self, key: str) -> None:
        spec = self.layout.places[key].spec
        try:
            with torch.inference_mode(False):
                self._on_device[key] = torch.zeros(spec.shape, dtype=spec.dtype, device=self.device)
        except torch.OutOfMemoryError as error:
            needed = self.layout.total_bytes - self.layout.state_bytes
            raise NoSpaceError(f"{needed:,} bytes are needed on {self.device}: {error}") from None


def require_host(device: torch.device) -> None:
    if not tensors.is_host(device):
        raise UnsupportedError(
            f"a buffer that is shared or on disk lives in host memory, not on {device}. Keep it "
            "out of the modules that you move, and pass output_device= to get batches there"
        )


_private: weakref.WeakSet[Storage] = weakref.WeakSet()
_forks = 0


def _count_fork() -> None:
    global _forks
    _forks += 1


def _detach_from_parent() -> None:
    """A forked child's copy gets a free lock, and draws that are not its siblings'."""
    for storage in _private:
        storage.monitor.reset()
        storage.seed([*storage._generator_words, _forks])


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_count_fork, after_in_child=_detach_from_parent)
