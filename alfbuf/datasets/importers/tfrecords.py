"""TFRecord files of ``tf.train.Example`` messages, read with no TensorFlow."""

import struct
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

import google_crc32c
from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory

from alfbuf.errors import FormatError

# One record: a ``tf.train.Feature`` for each key. A feature's values are in ``bytes_list.value``,
# ``float_list.value`` or ``int64_list.value``.
Example: TypeAlias = Mapping[str, Any]

# A record is its length, a checksum of that, its bytes, and a checksum of those.
_LENGTH_BYTES = 8
_CRC_BYTES = 4
_CRC_OFFSET = 0xA282EAD8

_Field = descriptor_pb2.FieldDescriptorProto
# Each kind of list that a feature can be: its number in the feature, and the type of its values.
_LISTS = {
    "bytes_list": (1, _Field.TYPE_BYTES),
    "float_list": (2, _Field.TYPE_FLOAT),
    "int64_list": (3, _Field.TYPE_INT64),
}


def _example_class() -> Any:
    """Has protobuf make a class that parses a ``tf.train.Example``.

    TensorFlow declares the features as a map. On the wire, that is a repeated pair of a key and a
    value, so that is what this declares.
    """
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    feature = file.message_type.add(name="Feature")
    for name, (number, kind) in _LISTS.items():
        values = file.message_type.add(name=name)
        values.field.add(name="value", number=1, type=kind, label=_Field.LABEL_REPEATED)
        feature.field.add(name=name, number=number, type_name=f".{name}")
    entry = file.message_type.add(name="Entry")
    entry.field.add(name="key", number=1, type=_Field.TYPE_STRING)
    entry.field.add(name="value", number=2, type_name=".Feature")
    features = file.message_type.add(name="Features")
    features.field.add(name="feature", number=1, type_name=".Entry", label=_Field.LABEL_REPEATED)
    example = file.message_type.add(name="Example")
    example.field.add(name="features", number=1, type_name=".Features")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))


_ExampleMessage = _example_class()


def read_examples(path: Path) -> Iterator[Example]:
    """Yields the records of a file.

    Raises:
        FormatError: if a record is cut off, or fails its checksum.
    """
    size = path.stat().st_size
    with path.open("rb") as stream:
        while stream.tell() < size:
            (length,) = struct.unpack("<Q", _checked_read(stream, _LENGTH_BYTES, size, path))
            record = _checked_read(stream, length, size, path)
            try:
                example = _ExampleMessage.FromString(record)
            except message.DecodeError:
                raise FormatError(f"{path} is damaged: a record is no tf.train.Example") from None
            yield {entry.key: entry.value for entry in example.features.feature}


def _checked_read(stream: BinaryIO, count: int, file_size: int, path: Path) -> bytes:
    """Reads `count` bytes, and checks them against the checksum that follows them."""
    start = stream.tell()
    if start + count + _CRC_BYTES > file_size:
        raise FormatError(f"{path} is truncated: the record at byte {start:,} does not end in it")
    data = stream.read(count)
    if stream.read(_CRC_BYTES) != masked_crc(data):
        raise FormatError(f"{path} is damaged: the bytes from {start:,} on fail their checksum")
    return data


def masked_crc(data: bytes) -> bytes:
    """Returns the format's checksum: a CRC-32C that is rotated by 15 bits, plus a constant."""
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + _CRC_OFFSET) % 2**32)
