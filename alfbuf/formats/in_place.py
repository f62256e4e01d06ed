"""Tensors that give a buffer its rows when torch.distributed.checkpoint loads into them.

That load writes to a state_dict's tensors, and counts on their being the model's own. A buffer's
are copies. So they note which of them a load plans to fill, and hand over when the last is filled.
"""

import threading
import weakref
from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from torch.utils.weak import WeakIdKeyDictionary

Restore = Callable[[dict[str, torch.Tensor]], None]


class _Group:
    """The tensors of one state_dict. It keeps neither them nor their buffer alive."""

    def __init__(self, restore: Restore) -> None:
        self.restore = weakref.WeakMethod(restore)
        self.tensors = weakref.WeakValueDictionary[str, torch.Tensor]()
        self.unfilled: set[int] = set()  # by their ids
        self.lock = threading.Lock()  # a reader may fill them in several threads

    def note_filled(self, tensor: torch.Tensor) -> None:
        with self.lock:
            self.unfilled.remove(id(tensor))
            is_last = not self.unfilled
        if is_last and (restore := self.restore()):
            restore(dict(self.tensors))


# Not an attribute of the tensors, since async_save would copy that.
_groups: Any = WeakIdKeyDictionary()


class StateTensor(torch.Tensor):
    """A tensor of a buffer's state_dict. Its results, copies and pickles are plain tensors."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]  # noqa: SLF001

    def __create_chunk_list__(self) -> list[object]:
        """torch asks for this as it plans a load, before it fills any tensor, and in no save."""
        # Imported here, because it is slow and not every build of torch has it.
        from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

        if self.numel():  # nothing is read for an empty one
            _groups[self].unfilled.add(id(self))
        return [ChunkStorageMetadata(torch.Size([0] * self.ndim), self.size())]

    def detach(self) -> torch.Tensor:
        """torch's readers fill a tensor by ``detach().copy_(values)``."""
        return self if self._is_awaited() else super().detach()

    def copy_(self, other: torch.Tensor, non_blocking: bool = False) -> Self:
        is_awaited = self._is_awaited()
        super().copy_(other, non_blocking and not is_awaited)
        if is_awaited:
            _groups[self].note_filled(self)
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        return super().detach().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self.clone()

    def _is_awaited(self) -> bool:
        return self in _groups and id(self) in _groups[self].unfilled


def watched(tensors: Mapping[str, torch.Tensor], restore: Restore) -> dict[str, torch.Tensor]:
    """Aliases of `tensors`. After a load in place, the bound method `restore` gets them."""
    group = _Group(restore)
    aliases: dict[str, torch.Tensor] = {}
    for key, tensor in tensors.items():
        aliases[key] = tensor.as_subclass(StateTensor)
        _groups[aliases[key]] = group
    group.tensors.update(aliases)
    return aliases
