"""Finding the addresses of inputs that the kernels can read as they lie."""

from collections.abc import Container, Sequence
from typing import Any

import torch

from alfbuf.errors import InvalidValueError
from alfbuf.specs import TensorSpec
from alfbuf.store.record import Record


class QuickMatcher:
    """`Record.flatten`, in one frame for plain dicts that are nested as the spec is."""

    def __init__(self, record: Record) -> None:
        self._record = record
        nodes: list[Any] = [record.pack(range(len(record.specs)))]
        self._dicts: list[tuple[int, tuple[Any, ...]]] = []  # each one's place, and its keys
        for at, node in enumerate(nodes):
            if type(node) is dict:
                self._dicts.append((at, tuple(node)))
                nodes += node.values()
        places = {node: at for at, node in enumerate(nodes) if type(node) is int}
        self._leaves = [places[leaf] for leaf in sorted(places)]
        self._has_only_dicts = len(self._leaves) + len(self._dicts) == len(nodes)

    def leaves_of(self, values: Any) -> list[Any]:
        """If `values` does not match, some leaf is no tensor."""
        nodes = [values]
        for at, keys in self._dicts:
            if type(nodes[at]) is not dict or len(nodes[at]) != len(keys):
                break
            nodes += map(nodes[at].get, keys)
        else:
            if self._has_only_dicts:
                return [*map(nodes.__getitem__, self._leaves)]
        try:
            return self._record.flatten(values)
        except InvalidValueError:
            return [None] * len(self._record.specs)


def addresses_of(
    values: Sequence[Any],
    specs: Sequence[TensorSpec],
    outer: tuple[int, ...] | None,
    device: torch.device,
    own_memory: Container[int] = (),
) -> list[int] | None:
    """None unless each is a dense tensor ``[*outer, *shape]`` whose bytes are its values.

    Args:
        outer: None stands for the shape of the last value, which must be a tensor.
        own_memory: the addresses of storages in which no value may lie.
    """
    addresses = []
    try:
        if outer is None:
            outer = tuple(values[-1].shape)
        for value, spec in zip(values, specs, strict=True):
            if type(value) is not torch.Tensor or value.dtype is not spec.dtype:
                return None
            if value.shape != outer + spec.shape or value.device != device:
                return None
            if not value.is_contiguous() or value.is_conj() or value.is_neg():
                return None
            storage = value.untyped_storage()
            start = storage.data_ptr()
            address = value.data_ptr()
            size = value.nbytes
            lacks_memory = (size and not start) or address + size > start + storage.nbytes()
            if lacks_memory or start in own_memory:
                return None
            addresses.append(address)
    except RuntimeError:  # as from a sparse tensor, or a tracer's stand-in
        return None
    return addresses


def dense_copy(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """A copy whose bytes are its values, in order."""
    return torch.empty(tensor.shape, dtype=dtype, device=tensor.device).copy_(tensor)
