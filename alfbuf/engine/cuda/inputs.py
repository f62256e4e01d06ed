"""Finding the addresses of inputs that the kernels can read in place."""

from collections.abc import Container, Hashable, Sequence
from typing import NamedTuple

import torch

from alfbuf.errors import InvalidValueError
from alfbuf.nest.structure import Nest
from alfbuf.specs import TensorSpec
from alfbuf.store.record import Record


class _DictNode(NamedTuple):
    """A dict in a record: its index among all nodes in breadth-first order, and its keys."""

    node_index: int
    keys: tuple[Hashable, ...]


class QuickMatcher:
    """Does `Record.flatten` in a single Python call, if the values are plain nested dicts."""

    def __init__(self, record: Record) -> None:
        self._record = record
        self._dicts: list[_DictNode] = []
        node_index_of_leaf: dict[int, int] = {}
        # This walks breadth first through a nest that has each leaf's index in the leaf's place.
        nodes = [record.pack(range(len(record.specs)))]
        for node_index, node in enumerate(nodes):
            if type(node) is dict:
                self._dicts.append(_DictNode(node_index, tuple(node)))
                nodes += node.values()
            elif type(node) is int:
                node_index_of_leaf[node] = node_index
        self._leaf_nodes = [node_index_of_leaf[leaf] for leaf in sorted(node_index_of_leaf)]
        self._has_only_dicts = len(self._leaf_nodes) + len(self._dicts) == len(nodes)

    def leaves_of(self, values: Nest) -> list[object]:
        """Returns the leaves in the record's order. If `values` does not match, some are None."""
        if self._has_only_dicts:
            nodes = [values]
            for node_index, keys in self._dicts:
                node = nodes[node_index]
                if type(node) is not dict or len(node) != len(keys):
                    break
                nodes += map(node.get, keys)
            else:
                return list(map(nodes.__getitem__, self._leaf_nodes))  # This needs no Python frame.
        try:
            return self._record.flatten(values)
        except InvalidValueError:
            return [None] * len(self._record.specs)


def addresses_of(
    values: Sequence[object],
    specs: Sequence[TensorSpec],
    outer: tuple[int, ...],
    device: torch.device,
    own_memory: Container[int] = (),
) -> list[int] | None:
    """Returns the address of each value, or None if a kernel cannot read one of them in place.

    Each must be a plain, contiguous tensor on `device`, with the dtype of its spec and the shape
    ``[*outer, *spec.shape]``. None may lie in a storage whose address is in `own_memory`.
    """
    addresses = []
    try:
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
    except RuntimeError:  # A sparse or nested tensor raises this, and so does a tracer's stand-in.
        return None
    return addresses


def dense_copy(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Returns a contiguous copy in `dtype`, which a kernel can read whatever `tensor` was."""
    return torch.empty(tensor.shape, dtype=dtype, device=tensor.device).copy_(tensor)
