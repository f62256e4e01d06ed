"""A buffer's metadata: a JSON object, in an array of the store's state."""

from collections.abc import Mapping
from typing import Any

from alfbuf.store.store import Store


def read(store: Store) -> dict[str, Any]:
    raise NotImplementedError


def replace(store: Store, metadata: Mapping[str, Any]) -> None:
    raise NotImplementedError
