"""Lets torch.distributed.checkpoint load a buffer, although it never calls `load_state_dict`.

That loader writes into the tensors of a model's state_dict, and relies on their being the model's
own. A buffer's tensors are copies, so the buffer would not get the rows. So a buffer's state_dict
has tensors of a subclass. They note which of them a load plans to fill, and when the last of those
has been filled, they hand all of them to the buffer.
"""

import threading
import weakref
from collections.abc import Callable, Mapping, MutableMapping
from typing import Self, SupportsIndex, TypeAlias

import torch
from torch.utils.weak import WeakIdKeyDictionary

Restore: TypeAlias = Callable[[dict[str, torch.Tensor]], None]


class _TensorGroup:
    """The tensors of one buffer's state_dict. It keeps neither them nor their buffer alive.

    Attributes:
        unfilled: the ids of the tensors that a load plans to fill, and has not filled yet.
        lock: guards the removal of ids, since a load may fill the tensors in several threads.
    """

    def __init__(self, restore: Restore) -> None:
        self.restore = weakref.WeakMethod(restore)
        self.tensors = weakref.WeakValueDictionary[str, torch.Tensor]()
        self.unfilled: set[int] = set()
        self.lock = threading.Lock()

    def note_filled(self, tensor: torch.Tensor) -> None:
        """Notes that `tensor` has its values. If it was the last, it restores the buffer."""
        with self.lock:
            self.unfilled.remove(id(tensor))
            is_last = not self.unfilled
        restore = self.restore()
        if is_last and restore is not None:
            restore(dict(self.tensors))


# Each tensor's group. It is not an attribute of the tensor, because `async_save` would copy that.
_groups: MutableMapping[torch.Tensor, _TensorGroup] = WeakIdKeyDictionary()


class StateTensor(torch.Tensor):
    """A tensor in a buffer's state_dict. Its results, copies and pickles are plain tensors."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]  # noqa: SLF001

    def __create_chunk_list__(self) -> list[object]:
        """Marks this tensor as one that a load will fill, and describes it as a single chunk.

        torch calls this as it plans a load, before it fills any tensor. It never does for a save.
        """
        # This import is slow, and not every build of torch has the module.
        from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

        if self.numel():  # torch reads nothing into an empty tensor.
            _groups[self].unfilled.add(id(self))
        return [ChunkStorageMetadata(torch.Size([0] * self.ndim), self.size())]

    def detach(self) -> torch.Tensor:
        """Returns this very tensor during a load, which fills it by ``detach().copy_(values)``."""
        return self if self._is_unfilled() else super().detach()

    def copy_(self, other: torch.Tensor, non_blocking: bool = False) -> Self:
        """Copies as any tensor does. During a load, it waits for the copy and then reports it."""
        if not self._is_unfilled():
            super().copy_(other, non_blocking)
            return self
        super().copy_(other, non_blocking=False)
        _groups[self].note_filled(self)
        return self

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        plain: object = super().detach()
        return plain.__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, object]) -> torch.Tensor:
        return self.clone()

    def _is_unfilled(self) -> bool:
        return self in _groups and id(self) in _groups[self].unfilled


def as_state_tensors(
    tensors: Mapping[str, torch.Tensor], restore: Restore
) -> dict[str, torch.Tensor]:
    """Returns a `StateTensor` over the memory of each of `tensors`, under the same keys.

    Args:
        restore: a bound method, which is called with those tensors once a load has filled them.
    """
    group = _TensorGroup(restore)
    aliases: dict[str, torch.Tensor] = {}
    for key, tensor in tensors.items():
        aliases[key] = tensor.as_subclass(StateTensor)
        _groups[aliases[key]] = group
    group.tensors.update(aliases)
    return aliases
