"""A module's weights in shared memory, with a version."""

import torch
from torch import nn

from alfbuf.envs.arrays import SharedArrays, batched_spec
from alfbuf.envs.sending import is_shared_buffer
from alfbuf.errors import InvalidValueError
from alfbuf.ipc import RLock
from alfbuf.specs import TensorSpec
from alfbuf.store.tensors import as_array, as_tensor
from alfbuf.system.memory import Array


class SharedWeights:
    """Carries the tensors of a module's ``state_dict`` from one process to others.

    A reader always gets one whole version, even if a publisher was killed part-way. You can pass
    this object to a child process under every start method. If the module holds a shared buffer,
    the buffer's rows are left out.

    Args:
        module: gives the names, shapes and dtypes, and the first weights.
        version: the number of those first weights.

    Raises:
        InvalidValueError: if `module` is no ``nn.Module``, or `version` is negative.
    """

    # The memory holds the version, and two slots for the weights: one for even versions and one
    # for odd ones. A publisher fills the slot that is not in use, and only then raises the version.
    def __init__(self, module: nn.Module, version: int = 0) -> None:
        if version < 0:
            raise InvalidValueError(f"version must be at least 0, got {version}")
        tensors = _tensors_of(module)
        self._specs = {name: TensorSpec.from_tensor(tensor) for name, tensor in tensors.items()}
        spec = {"slots": batched_spec(self._specs, 2), "version": TensorSpec((1,), torch.int64)}
        self._shared = SharedArrays(spec)
        self._lock = RLock()
        self._store(tensors, version)

    @property
    def version(self) -> int:
        """The number of the newest weights. Reading it takes no lock."""
        return int(self._shared.arrays["version"][0])

    def publish(self, module: nn.Module) -> int:
        """Stores the weights of `module` as the next version.

        Returns:
            The number of that version.

        Raises:
            InvalidValueError: if the module's names, shapes or dtypes differ from the first one's.
        """
        tensors = self._matching_tensors(module)
        with self._lock:
            version = self.version + 1
            self._store(tensors, version)
        return version

    def pull(self, module: nn.Module, held: int | None = None) -> int:
        """Copies the newest weights into a module.

        Args:
            module: the module whose weights to overwrite.
            held: the version that `module` holds. Nothing is copied while that is the newest.

        Returns:
            The version that `module` now holds.

        Raises:
            InvalidValueError: if the module's names, shapes or dtypes differ from the first one's.
        """
        if held is not None and held == self.version:
            return held
        tensors = self._matching_tensors(module)
        with self._lock:
            version = self.version
            for tensor, stored in zip(tensors.values(), self._slot(version), strict=True):
                if tensor.is_cpu:
                    as_array(tensor)[...] = stored  # torch's own copy can hang in a forked child.
                else:
                    tensor.copy_(as_tensor(stored, tensor.dtype))
        return version

    def _store(self, tensors: dict[str, torch.Tensor], version: int) -> None:
        """Writes `tensors` as `version`. The caller holds the lock, once others have the object."""
        for tensor, stored in zip(tensors.values(), self._slot(version), strict=True):
            stored[...] = as_array(tensor)
        self._shared.arrays["version"][0] = version

    def _slot(self, version: int) -> list[Array]:
        """Returns the arrays that hold the weights of `version`, in the order of the specs."""
        slots = self._shared.arrays["slots"]
        return [slots[name][version % 2, ...] for name in self._specs]

    def _matching_tensors(self, module: nn.Module) -> dict[str, torch.Tensor]:
        """Returns the module's weights in the order of the specs, or raises if they do not fit."""
        tensors = _tensors_of(module)
        lone_names = sorted(tensors.keys() ^ self._specs.keys())
        if lone_names:
            raise InvalidValueError(
                f"only one of the module and the shared weights has {lone_names}"
            )
        for name, spec in self._specs.items():
            if (tensors[name].shape, tensors[name].dtype) != (spec.shape, spec.dtype):
                given = TensorSpec.from_tensor(tensors[name])
                raise InvalidValueError(f"weight {name!r}: expected {spec}, got {given}")
        return {name: tensors[name] for name in self._specs}


def _tensors_of(module: nn.Module) -> dict[str, torch.Tensor]:
    """Returns the tensors of the module's ``state_dict``, except those of shared buffers."""
    if not isinstance(module, nn.Module):
        raise InvalidValueError(f"expected a torch.nn.Module, got {module!r}")
    submodules = module.named_modules(remove_duplicate=False)
    buffer_prefixes = tuple(f"{name}." for name, each in submodules if is_shared_buffer(each))
    return {
        name: value
        for name, value in module.state_dict().items()
        if torch.is_tensor(value) and not name.startswith(buffer_prefixes)
    }
