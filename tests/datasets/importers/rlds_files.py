"""Writes a small RLDS dataset, with protobuf's wire format spelt out by hand."""

import io
import json
import struct
import zlib

import numpy as np
from PIL import Image

LENGTHS = [3, 1, 4, 2]  # in RLDS's steps, the last of which holds only an observation
SHARDS = [[0, 1, 2], [3]]


def crc32c(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc = _CRC_TABLE[(crc ^ byte) & 255] ^ crc >> 8
    return crc ^ 0xFFFFFFFF


def _crc_of_byte(crc):
    for _ in range(8):
        crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    return crc


_CRC_TABLE = [*map(_crc_of_byte, range(256))]


def framed(record):
    def checked(data):
        crc = crc32c(data)
        return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)

    return checked(struct.pack("<Q", len(record))) + checked(record)


def varint(number):
    number %= 2**64
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number, payload):
    return varint(number << 3 | 2) + varint(len(payload)) + payload


def feature(values):
    if isinstance(values, list):
        return field(1, b"".join(field(1, each) for each in values))
    if values.dtype.kind == "f":
        return field(2, field(1, values.astype("<f4").tobytes()))
    return field(3, field(1, b"".join(map(varint, values.astype(np.int64).ravel().tolist()))))


def example(features):
    entries = (field(1, key.encode()) + field(2, feature(each)) for key, each in features.items())
    return field(1, b"".join(field(1, entry) for entry in entries))


def image_file(pixels, kind):
    stream = io.BytesIO()
    Image.fromarray(pixels).save(stream, kind)
    return stream.getvalue()


def colours(number):
    return np.random.default_rng(number).integers(256, size=(4, 6, 3), dtype=np.uint8)


def depths(number):
    return np.linspace(0, number, 24, dtype=np.float32).reshape(4, 6, 1)


def episode(index):
    """Step s of episode e has the number 10 e + s."""
    steps = np.arange(LENGTHS[index])
    numbers = 10 * index + steps
    is_last = steps == steps[-1]
    return {
        "episode_metadata/file_path": [f"run {index}".encode()],
        "steps/observation/image": [image_file(colours(n), "JPEG") for n in numbers],
        "steps/observation/wrist": [image_file(colours(n), "PNG") for n in numbers],
        "steps/observation/depth": [image_file(depths(n).view(np.uint8), "PNG") for n in numbers],
        "steps/observation/state": np.stack([numbers, -numbers], 1),
        "steps/observation/fine": [zlib.compress(np.float64(n + 1e-12).tobytes()) for n in numbers],
        "steps/action": numbers / 2,
        "steps/reward": numbers * 1.0,
        "steps/language_instruction": ["öffne".encode()] * len(steps),
        "steps/is_first": steps == 0,
        "steps/is_last": is_last,
        "steps/is_terminal": is_last & (index == 2),
    }


def tensor(dtype, *shape, kind="tensor", **more):
    return {kind: {"shape": {"dimensions": [*map(str, shape)]}, "dtype": dtype, **more}}


def group(**features):
    return {"featuresDict": {"features": features}}


def listing(**more):
    observation = group(
        image=tensor("uint8", 4, 6, 3, kind="image", encodingFormat="jpeg"),
        wrist=tensor("uint8", -1, -1, 3, kind="image"),
        depth=tensor("float32", 4, 6, 1, kind="image"),
        state=tensor("int32", 2),
        fine=tensor("float64", encoding="zlib"),
    )
    step = group(
        observation=observation,
        action=tensor("float32"),
        reward=tensor("float32"),
        language_instruction={"text": {}},
        **dict.fromkeys(["is_first", "is_last", "is_terminal"], tensor("bool")),
        **more,
    )
    steps = {"sequence": {"feature": step, "length": "-1"}}
    return group(steps=steps, episode_metadata=group(file_path={"text": {}}))


def shard(root, number):
    return root / f"arm-train.tfrecord-{number:05}-of-00002"


def write(root, change=lambda features: features):
    root.mkdir(exist_ok=True)
    (root / "features.json").write_text(json.dumps(listing()))
    splits = [{"name": "train", "shardLengths": [str(len(each)) for each in SHARDS]}]
    (root / "dataset_info.json").write_text(json.dumps({"name": "arm", "splits": splits}))
    for number, indices in enumerate(SHARDS):
        records = [example(change(episode(index))) for index in indices]
        shard(root, number).write_bytes(b"".join(map(framed, records)))
    return root
