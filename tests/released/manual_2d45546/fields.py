import numpy as np

from alfbuf import CompressedSpec, RaggedSpec, ReplayBuffer, TensorSpec, TextSpec

spec = {
    "image": CompressedSpec(TensorSpec((84, 84), "uint8"), "lz4"),
    "points": RaggedSpec((3,)),
    "task": TextSpec(),
}
buffer = ReplayBuffer(spec, 1, 1000, max_bytes=10**6)
for count in (2, 5):
    image = np.zeros((84, 84), np.uint8)
    buffer.add({"image": image, "points": np.ones((count, 3)), "task": "stack the cups"})

batch, _ = buffer.read(0, [0, 1])
assert batch["points"].padded().shape == (2, 5, 3)
assert batch["task"] == ["stack the cups"] * 2
assert buffer.bytes_in_use < 1000 and buffer.compression_ratio > 50
