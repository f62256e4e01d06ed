"""A buffer's metadata, as a dict whose changes are stored at once.

The dict, and each dict and list within it, is a *linked* copy, which knows where in the metadata it
belongs. A change is made under the lock, to what is stored at that place at that moment. So it
keeps whatever other processes have changed meanwhile.
"""

import abc
import json
import operator
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, Self, SupportsIndex

from alfbuf.errors import InvalidValueError, StateError, UnsupportedError
from alfbuf.ipc import RLock
from alfbuf.store import json_values, metadata_slots
from alfbuf.store.json_values import KeyPath
from alfbuf.store.metadata_slots import MAX_BYTES
from alfbuf.store.schema import METADATA_KEY
from alfbuf.store.store import Store


def read(store: Store) -> dict[str, Any]:
    """Returns the store's metadata as a linked dict. Reading it writes nothing to the store."""
    with _lock_of(store):
        value = _stored(store)
    # A folder outlives its buffer, so a later change still matters, and the dict keeps its store
    # alive. It keeps no other kind of store alive.
    is_folder = store.checksums is not None
    get_store = (lambda: store) if is_folder else weakref.ref(store)
    linked: dict[str, Any] = _linked(value, _Place(get_store, ()))
    return linked


def replace(store: Store, metadata: Mapping[str, object]) -> None:
    """Stores `metadata` in place of all that the store had."""
    if not isinstance(metadata, Mapping):
        raise InvalidValueError(f"metadata must be a dict, got {metadata!r:.80}")
    text = json_values.encode(metadata, MAX_BYTES)
    with _lock_to_change(store):
        metadata_slots.write(store, text)


def _stored(store: Store) -> dict[str, Any]:
    return metadata_slots.decode(store.arrays[METADATA_KEY], "the buffer")


def _lock_of(store: Store) -> RLock:
    """Returns a lock that does not wait for the device, since metadata lies only on the host."""
    return store.device_link.launch_lock if store.device_link else store.lock


def _lock_to_change(store: Store) -> RLock:
    """Checks that the store may be changed, and returns the lock to take for the change."""
    store.runtime.require_writable()
    # The change will sync a folder. Syncing its unflushed rows now keeps that wait out of the lock.
    metadata_slots.sync(store)
    return _lock_of(store)


class _Place(NamedTuple):
    """Where a dict or a list is stored.

    Attributes:
        get_store: returns the store, or None if that has been freed.
        path: the keys and the indices that lead to the dict or the list.
    """

    get_store: Callable[[], Store | None]
    path: KeyPath

    def below(self, key: str | int) -> "_Place":
        return _Place(self.get_store, (*self.path, key))

    def find(self, metadata: dict[str, Any]) -> Any:
        """Returns what lies at this place in `metadata`, or None if there is no such place."""
        value: Any = metadata
        try:
            for key in self.path:
                value = value[key]
        except (LookupError, TypeError):
            return None
        return value


def _linked(value: object, place: _Place) -> Any:
    """Returns a linked copy of a dict or a list. Any other value is returned as it is."""
    if not isinstance(value, dict | list):
        return value
    node: _Linked = dict.__new__(_Dict) if isinstance(value, dict) else list.__new__(_List)
    node.place = place
    node.load_items(value)
    return node


def _stored_at_once(method: str) -> Callable[..., Any]:
    """Returns a method that calls the dict's or the list's `method` on the stored value."""

    def change(self: "_Linked", *arguments: object, **options: object) -> Any:
        return self._change(operator.methodcaller(method, *arguments, **options))

    return change


class _Linked:
    """The base of the linked dicts and lists."""

    place: _Place
    plain_type: type

    def __new__(cls, *arguments: object, **items: object) -> Any:
        """Makes a plain container, for code like `dataclasses.asdict` that rebuilds one by type."""
        return cls.plain_type(*arguments, **items)

    @abc.abstractmethod
    def load_items(self, value: Any) -> None:
        """Replaces the items of this copy with those of `value`, and stores nothing."""

    def copy(self) -> Any:
        """Returns a deep copy made of plain dicts and lists, which is not linked to the buffer."""
        return json.loads(json.dumps(self))

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[object, ...]:
        return self.plain_type, (self.copy(),)

    def _child(self, key: str | int, value: object, held: object) -> object:
        """Returns the item to hold at `key` for the stored `value`, given the item `held` so far.

        An item that has not changed stays the same object, because the caller may still have it.
        """
        if isinstance(held, _Linked) and json.dumps(held) == json.dumps(value):
            return held
        return _linked(value, self.place.below(key))

    def _change(self, edit: Callable[[Any], Any]) -> Any:
        """Calls `edit` on a plain copy of what is stored here now, and stores the edited copy.

        Returns what `edit` returned.
        """
        store = self.place.get_store()
        if store is None:
            raise StateError(
                "the buffer of this metadata has moved or is gone, so nothing was changed. Read "
                "buffer.metadata again, or take its copy() for a dict of your own"
            )
        with _lock_to_change(store):
            metadata = _stored(store)
            target = self.place.find(metadata)
            self._require_same(target)
            result = edit(target)
            text = json_values.encode(metadata, MAX_BYTES)
            metadata_slots.write(store, text)
        self.load_items(self.place.find(json.loads(text)))
        return result

    def _require_same(self, stored: object) -> None:
        """Raises a `StateError` unless `stored` is the container that this copy was made from.

        The items of a list may have shifted, so anything within a list must also be equal in value.
        """
        is_in_a_list = any(isinstance(key, int) for key in self.place.path)
        is_another = is_in_a_list and json.dumps(stored) != json.dumps(self)
        if is_another or not isinstance(stored, self.plain_type):
            raise StateError(
                f"the metadata at {[*self.place.path]!r:.200} was replaced or removed since it was "
                "read, so nothing was changed. Read buffer.metadata again"
            )

    __setitem__ = _stored_at_once("__setitem__")
    __delitem__ = _stored_at_once("__delitem__")
    pop = _stored_at_once("pop")
    clear = _stored_at_once("clear")


class _Dict(_Linked, dict[str, Any]):
    plain_type = dict
    popitem = _stored_at_once("popitem")

    def load_items(self, value: dict[str, Any]) -> None:
        items = {key: self._child(key, item, self.get(key)) for key, item in value.items()}
        dict.clear(self)
        dict.update(self, items)

    def update(self, *others: Any, **items: Any) -> None:
        changes = dict(*others, **items)
        self._change(lambda stored: stored.update(changes))

    def setdefault(self, key: str, default: Any = None) -> Any:
        self._change(lambda stored: stored.setdefault(key, default))
        return self[key]

    def __or__(self, other: Any) -> Any:
        return self.copy() | other

    def __ior__(self, other: Any) -> Self:  # type: ignore[override]
        if not self.place.path:
            raise UnsupportedError(
                "|= would assign all of the metadata, and could undo another process's change: "
                "call buffer.metadata.update(...)"
            )
        self.update(other)
        return self


class _List(_Linked, list[Any]):
    plain_type = list
    append = _stored_at_once("append")
    insert = _stored_at_once("insert")
    remove = _stored_at_once("remove")
    reverse = _stored_at_once("reverse")
    sort = _stored_at_once("sort")

    def load_items(self, value: list[Any]) -> None:
        held = dict(enumerate(self))
        items = [self._child(index, item, held.get(index)) for index, item in enumerate(value)]
        list.clear(self)
        list.extend(self, items)

    def extend(self, items: Iterable[Any]) -> None:
        added = list(items)
        self._change(lambda stored: stored.extend(added))

    def __iadd__(self, items: Iterable[Any]) -> Self:  # type: ignore[misc]
        self.extend(items)
        return self

    def __imul__(self, count: SupportsIndex) -> Self:
        self._change(lambda stored: stored.__imul__(count))
        return self
