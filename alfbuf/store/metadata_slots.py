"""How metadata lies in its array, so that a kill or a power cut leaves the old value or the new.

The array has two rows, called slots. Each holds a header, and then the JSON text. The serial number
and the CRC in the header together are the slot's *stamp*. A stamp is set last and erased first,
each time with one 8-byte write, and a slot without a stamp is ignored. A change fills the other
slot, stamps it, and only then erases the old one.
"""

import contextlib
import json
import struct
import zlib
from typing import Any, NamedTuple

import numpy as np

from alfbuf.errors import FormatError
from alfbuf.store import json_values
from alfbuf.store.schema import METADATA, METADATA_KEY
from alfbuf.store.store import Store
from alfbuf.system import lock
from alfbuf.system.memory import Array

_HEADER = struct.Struct("<III")
_STAMP_BYTES = 8
_LAST_SERIAL = 2**32 - 1  # The next serial number after this is 1.
_EMPTY = b"{}"  # the text if neither slot has a stamp

MAX_BYTES = METADATA.shape[1] - _HEADER.size


class _Header(NamedTuple):
    """The start of a slot. Each field is a little-endian uint32."""

    serial: int
    crc: int  # of the serial number and the text
    length: int  # of the text


def decode(slots: Array, origin: str) -> dict[str, Any]:
    """Returns the metadata in the array `slots`. It needs no lock.

    Raises:
        FormatError: if the metadata is damaged. The message calls its holder `origin`.
    """
    text = _current_text(_steady_copy(slots))
    if text is not None:
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads(text.decode())
            json_values.encode(value, MAX_BYTES)  # This refuses what no buffer could have stored.
            if isinstance(value, dict):
                return value
    raise FormatError(f"{origin} has damaged metadata: it fails its checksum, or is no JSON object")


def is_whole(slots: Array) -> bool:
    """Whether the array `slots` holds undamaged metadata."""
    try:
        decode(slots, "it")
    except FormatError:
        return False
    return True


def tidied(slots: Array) -> Array:
    """Returns a copy of the array to save, without anything that a killed change left in it.

    Equal metadata gives equal bytes. A damaged array is copied as it is, so the damage shows.
    """
    slots = _steady_copy(slots)
    text = _current_text(slots)
    if text is None:
        return slots
    return slots_holding(text)


def text_in(slots: Array) -> bytes:
    """Returns the metadata in `slots` as JSON text. Raises a `FormatError` if it is damaged."""
    return json_values.encode(decode(slots, "the buffer"), MAX_BYTES)


def slots_holding(text: bytes) -> Array:
    """Returns a new array of slots that holds the JSON `text`, of at most `MAX_BYTES`."""
    slots = np.zeros(METADATA.shape, np.uint8)
    if text != _EMPTY:
        _fill(slots[0], text)
        _stamp(slots[0], 1, text)
    return slots


def write(store: Store, text: bytes) -> None:
    """Stores the JSON `text` as the metadata. A folder has it on the disk afterwards.

    Hold the lock.
    """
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
    """Makes all writes so far take effect before any later one, also on a folder's disk."""
    lock.fence()
    if store.checksums is not None:
        store.allocation.block_of(METADATA_KEY).sync()


def _steady_copy(slots: Array) -> Array:
    """Copies the array without the lock, trying again until no stamp changes during the copy.

    The current slot of such a copy is whole, because it cannot change while it keeps its stamp.
    """
    while True:
        stamps = [_stamp_of(slot) for slot in slots]
        lock.fence()
        copy = np.array(slots, order="C")
        lock.fence()
        if stamps == [_stamp_of(slot) for slot in slots]:
            return copy


def _current_slot(slots: Array) -> int:
    """Returns the index of the slot that counts. If both have stamps, that is the newer one."""
    first, second = slots
    if _stamp_of(first) and _stamp_of(second):
        return 1 if _header_of(second).serial == _serial_after(first) else 0
    return 1 if _stamp_of(second) else 0


def _current_text(slots: Array) -> bytes | None:
    """Returns the text of the slot that counts, or None if that is damaged."""
    slot = slots[_current_slot(slots)]
    if not _stamp_of(slot):
        return _EMPTY
    header = _header_of(slot)
    text = slot[_HEADER.size :][: header.length].tobytes()
    is_intact = len(text) == header.length and _crc(header.serial, text) == header.crc
    return text if is_intact else None


def _header_of(slot: Array) -> _Header:
    return _Header(*_HEADER.unpack_from(slot.data))


def _stamp_of(slot: Array) -> int:
    return int.from_bytes(slot[:_STAMP_BYTES].tobytes(), "little")


def _serial_after(slot: Array) -> int:
    return _header_of(slot).serial % _LAST_SERIAL + 1


def _crc(serial: int, text: bytes) -> int:
    return zlib.crc32(serial.to_bytes(4, "little") + text)


def _fill(slot: Array, text: bytes) -> None:
    """Writes all of a slot but its stamp."""
    body = len(text).to_bytes(4, "little") + text
    slot[_STAMP_BYTES:][: len(body)] = np.frombuffer(body, np.uint8)


def _stamp(slot: Array, serial: int, text: bytes) -> None:
    slot[:_STAMP_BYTES].view("<u8")[0] = (_crc(serial, text) << 32) | serial


def _erase(slot: Array) -> None:
    slot[:_STAMP_BYTES].view("<u8")[0] = 0
    lock.fence()
    slot[_STAMP_BYTES:] = 0
