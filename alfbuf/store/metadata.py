"""A buffer's metadata, as a dict whose changes are stored at once.

The dict, and each dict and list in it, is a copy that knows its place. A change is made under the
lock to what is stored at that place now, so it keeps what other processes have changed meanwhile.
"""

import json
import operator
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, Self, SupportsIndex

from alfbuf.errors import InvalidValueError, StateError, UnsupportedError
from alfbuf.ipc import RLock
from alfbuf.store import json_values, metadata_slots
from alfbuf.store.metadata_slots import MAX_BYTES
from alfbuf.store.schema import METADATA_KEY
from alfbuf.store.store import Store


def read(store: Store) -> dict[str, Any]:
    """It writes nothing."""
    with _lock_of(store):
        value = _stored(store)
    # A folder outlives its buffer, so a change to it still counts. No other store is kept alive.
    get_store = weakref.ref(store) if store.checksums is None else lambda: store
    linked: dict[str, Any] = _linked(value, _Place(get_store, ()))
    return linked


def replace(store: Store, metadata: Mapping[str, Any]) -> None:
    if not isinstance(metadata, Mapping):
        raise InvalidValueError(f"metadata must be a dict, got {metadata!r:.80}")
    text = json_values.encode(metadata, MAX_BYTES)
    with _lock_to_change(store):
        metadata_slots.write(store, text)


def _stored(store: Store) -> dict[str, Any]:
    return metadata_slots.decode(store.arrays[METADATA_KEY], "the buffer")


def _lock_of(store: Store) -> RLock:
    """The store's mutex, with no wait for a device: metadata is only ever on the host."""
    return store.link.launch_lock if store.link else store.lock


def _lock_to_change(store: Store) -> RLock:
    store.runtime.require_writable()
    metadata_slots.sync(store)  # a folder's unflushed rows, without holding anyone up
    return _lock_of(store)


class _Place(NamedTuple):
    """Where a dict or a list is stored: `path` has the keys and indices that lead to it."""

    get_store: Callable[[], Store | None]
    path: tuple[str | int, ...]

    def below(self, key: str | int) -> "_Place":
        return _Place(self.get_store, (*self.path, key))

    def find(self, metadata: dict[str, Any]) -> Any:
        """What lies here in `metadata`, or None."""
        value: Any = metadata
        try:
            for key in self.path:
                value = value[key]
        except (LookupError, TypeError):
            return None
        return value


def _linked(value: Any, place: _Place) -> Any:
    if not isinstance(value, dict | list):
        return value
    node: _Linked = dict.__new__(_Dict) if isinstance(value, dict) else list.__new__(_List)
    node.place = place
    node.show(value)
    return node


def _stored_at_once(method: str) -> Callable[..., Any]:
    """A method of dict or list, as one that changes what is stored."""

    def change(self: "_Linked", *arguments: Any, **options: Any) -> Any:
        return self._change(operator.methodcaller(method, *arguments, **options))

    return change


class _Linked:
    """What the dicts and the lists share."""

    place: _Place
    plain_type: type

    def __new__(cls, *arguments: Any, **items: Any) -> Any:
        """Code that rebuilds a container by its type, as `dataclasses.asdict`, gets a plain one."""
        return cls.plain_type(*arguments, **items)

    def show(self, value: Any) -> None:
        """Takes on the items of `value`, and stores nothing."""
        raise NotImplementedError

    def copy(self) -> Any:
        """Plain dicts and lists throughout, which have nothing to do with the buffer."""
        return json.loads(json.dumps(self))

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return self.plain_type, (self.copy(),)

    def _child(self, key: str | int, value: Any, shown: Any) -> Any:
        """An item that has not changed stays the same object, since the caller may hold it."""
        if isinstance(shown, _Linked) and json.dumps(shown) == json.dumps(value):
            return shown
        return _linked(value, self.place.below(key))

    def _change(self, edit: Callable[[Any], Any]) -> Any:
        """Calls `edit` with a plain copy of what is stored here now, and stores the outcome."""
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
        self.show(self.place.find(json.loads(text)))
        return result

    def _require_same(self, stored: Any) -> None:
        """A list's items may have shifted, so one of those is known only by its value."""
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

    def show(self, value: dict[str, Any]) -> None:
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

    def show(self, value: list[Any]) -> None:
        shown = dict(enumerate(self))
        items = [self._child(index, item, shown.get(index)) for index, item in enumerate(value)]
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
