"""How metadata lies in its array, so that a kill or a power cut leaves the old value or the new.

Each of the array's two rows is a slot: a serial, a CRC-32 and a length, as little-endian uint32,
and then that many bytes of JSON. The serial and the CRC together are the slot's *stamp*. It is set
last and erased first, each time in one store, so a slot without a stamp counts for nothing.
"""

import contextlib
import json
import struct
import zlib
from typing import Any

import numpy as np

from alfbuf.errors import FormatError
from alfbuf.store import json_values
from alfbuf.store.schema import METADATA, METADATA_KEY
from alfbuf.store.store import Store
from alfbuf.system import lock
from alfbuf.system.memory import Array

_HEADER = struct.Struct("<III")
_STAMP_BYTES = 8
_LAST_SERIAL = 2**32 - 1  # after which they begin again at 1
_EMPTY = b"{}"

MAX_BYTES = METADATA.shape[1] - _HEADER.size


def decode(slots: Array, origin: str) -> dict[str, Any]:
    """The value in `slots`. It needs no lock. `origin` names their holder in a `FormatError`."""
    text = _current_text(_steady_copy(slots))
    if text is not None:
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads(text.decode())
            json_values.encode(value, MAX_BYTES)
            if isinstance(value, dict):
                return value
    raise FormatError(f"{origin} has damaged metadata: it fails its checksum, or is no JSON object")


def is_whole(slots: Array) -> bool:
    try:
        decode(slots, "it")
    except FormatError:
        return False
    return True


def tidied(slots: Array) -> Array:
    """A copy to save. Equal values give equal bytes, with nothing that a killed change left."""
    slots = _steady_copy(slots)
    text = _current_text(slots)
    if text is None:
        return slots  # Damage stays damage.
    return holding(text)


def text_in(slots: Array) -> bytes:
    """The value as JSON."""
    return json_values.encode(decode(slots, "the buffer"), MAX_BYTES)


def holding(text: bytes) -> Array:
    """New slots with this text, of at most `MAX_BYTES`."""
    slots = np.zeros(METADATA.shape, np.uint8)
    if text != _EMPTY:
        _fill(slots[0], text)
        _stamp(slots[0], 1, text)
    return slots


def write(store: Store, text: bytes) -> None:
    """Under the lock: makes `text` the value. In a folder, it is then on the disk."""
    slots = store.arrays[METADATA_KEY]
    current = _current_slot(slots)
    old = slots[current]
    new = slots[1 - current]
    if new.any():  # A change was cut off, and its value may not be on the disk yet.
        sync(store)
        _erase(new)
    if text == _current_text(slots):
        return
    _fill(new, text)
    sync(store)
    _stamp(new, _serial_after(old), text)
    sync(store)
    _erase(old)
    sync(store)


def sync(store: Store) -> None:
    """What was written so far comes before all that follows, also on a folder's disk."""
    lock.fence()
    if store.checksums is not None:
        store.allocation.block_of(METADATA_KEY).sync()


def _steady_copy(slots: Array) -> Array:
    """A copy during which no stamp changed, and so neither did the current slot."""
    while True:
        stamps = [*map(_stamp_of, slots)]
        lock.fence()
        copy = np.array(slots, order="C")
        lock.fence()
        if stamps == [*map(_stamp_of, slots)]:
            return copy


def _current_slot(slots: Array) -> int:
    """The index of the slot that counts. Of two with stamps, it is the one that came second."""
    first, second = slots
    if _stamp_of(first) and _stamp_of(second):
        return int(_HEADER.unpack_from(second.data)[0] == _serial_after(first))
    return int(bool(_stamp_of(second)))


def _current_text(slots: Array) -> bytes | None:
    """None if it is damaged."""
    slot = slots[_current_slot(slots)]
    if not _stamp_of(slot):
        return _EMPTY
    serial, crc, length = _HEADER.unpack_from(slot.data)
    text = slot[_HEADER.size :][:length].tobytes()
    return text if len(text) == length and _crc(serial, text) == crc else None


def _stamp_of(slot: Array) -> int:
    return int.from_bytes(slot[:_STAMP_BYTES].tobytes(), "little")


def _serial_after(slot: Array) -> int:
    serial: int = _HEADER.unpack_from(slot.data)[0]
    return serial % _LAST_SERIAL + 1


def _crc(serial: int, text: bytes) -> int:
    return zlib.crc32(serial.to_bytes(4, "little") + text)


def _fill(slot: Array, text: bytes) -> None:
    body = len(text).to_bytes(4, "little") + text
    slot[_STAMP_BYTES:][: len(body)] = np.frombuffer(body, np.uint8)


def _stamp(slot: Array, serial: int, text: bytes) -> None:
    slot[:_STAMP_BYTES].view("<u8")[0] = _crc(serial, text) << 32 | serial


def _erase(slot: Array) -> None:
    slot[:_STAMP_BYTES].view("<u8")[0] = 0
    lock.fence()
    slot[_STAMP_BYTES:] = 0
