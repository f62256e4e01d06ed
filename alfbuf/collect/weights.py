"""A module's weights in shared memory, with a version."""

import itertools

import numpy as np
import torch
from torch import nn

from alfbuf.errors import InvalidValueError
from alfbuf.ipc import RLock, SharedMemory
from alfbuf.kernels.protocol import Array
from alfbuf.specs import CARRIERS, TensorSpec

_ALIGNMENT = 64


class SharedWeights:
    """Carries the tensors of a module's ``state_dict`` from one process to others.

    A reader always gets one whole version, even if a publisher was killed part-way. It travels
    through `multiprocessing` under every start method.

    Args:
        module: gives the names, shapes and dtypes, and the first weights.
        version: the number of those first weights.
    """

    # The memory holds the version, then two slots. A publisher fills the slot that is not in use
    # and only then moves the version, whose parity names the slot.
    def __init__(self, module: nn.Module, version: int = 0) -> None:
        if version < 0:
            raise InvalidValueError(f"version must be at least 0, got {version}")
        tensors = _tensors_of(module)
        self._specs = {name: TensorSpec.from_tensor(tensor) for name, tensor in tensors.items()}
        sizes = (-(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT for tensor in tensors.values())
        *self._offsets, self._slot_bytes = itertools.accumulate(sizes, initial=0)
        self._memory = SharedMemory(_ALIGNMENT + 2 * self._slot_bytes)
        self._lock = RLock()
        self._store(tensors, version)

    @property
    def version(self) -> int:
        """The number of the newest weights. Reading it takes no lock."""
        return int(self._memory.array[:8].view(np.int64)[0])

    def publish(self, module: nn.Module) -> int:
        """Copies the weights of `module` in as the next version, and returns its number."""
        tensors = self._matching_tensors(module)
        with self._lock:
            version = self.version + 1
            self._store(tensors, version)
        return version

    def pull(self, module: nn.Module, held: int | None = None) -> int:
        """Copies the newest weights into `module`, and returns their version.

        Args:
            held: the version that `module` holds. Nothing is copied while that is the newest.
        """
        if held is not None and held == self.version:
            return held
        tensors = self._matching_tensors(module)
        with self._lock:
            version = self.version
            for tensor, stored in zip(tensors.values(), self._slot(version), strict=True):
                if tensor.is_cpu:
                    _as_array(tensor)[...] = stored
                else:
                    tensor.copy_(torch.from_numpy(stored).view(tensor.dtype))
        return version

    def _store(self, tensors: dict[str, torch.Tensor], version: int) -> None:
        for tensor, stored in zip(tensors.values(), self._slot(version), strict=True):
            stored[...] = _as_array(tensor.cpu())
        self._memory.array[:8].view(np.int64)[0] = version

    def _slot(self, version: int) -> list[Array]:
        start = _ALIGNMENT + version % 2 * self._slot_bytes
        return [
            np.ndarray(spec.shape, CARRIERS[spec.dtype], self._memory.array, start + offset)
            for spec, offset in zip(self._specs.values(), self._offsets, strict=True)
        ]

    def _matching_tensors(self, module: nn.Module) -> dict[str, torch.Tensor]:
        tensors = _tensors_of(module)
        if odd := sorted(tensors.keys() ^ self._specs.keys()):
            raise InvalidValueError(f"only one of the module and the shared weights has {odd}")
        for name, spec in self._specs.items():
            if (tensors[name].shape, tensors[name].dtype) != (spec.shape, spec.dtype):
                given = TensorSpec.from_tensor(tensors[name])
                raise InvalidValueError(f"weight {name!r}: expected {spec}, got {given}")
        return {name: tensors[name] for name in self._specs}


def _tensors_of(module: nn.Module) -> dict[str, torch.Tensor]:
    if not isinstance(module, nn.Module):
        raise InvalidValueError(f"expected a torch.nn.Module, got {module!r}")
    return {name: value for name, value in module.state_dict().items() if torch.is_tensor(value)}


def _as_array(tensor: torch.Tensor) -> Array:
    """A view for NumPy to copy through: torch's own copy can hang in a forked child."""
    return (tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor).numpy()
