"""Has TensorFlow Datasets write an RLDS dataset, and then what it reads back from that.

It runs in TensorFlow's environment: ``python write_rlds.py FOLDER``.
"""

import sys
from pathlib import Path

import numpy as np
import tensorflow_datasets as tfds

LENGTHS = {"train": [5, 2, 9, 4], "val": [3, 3]}
tfds.core.utils.gcs_utils._is_gcs_disabled = True  # or it asks Google for the dataset's description


def step(rng, index, length):
    ramp = np.linspace(0, 200, 48 * 64 * 3).reshape(48, 64, 3) + 5 * index
    return {
        "observation": {
            "image": ramp.astype(np.uint8),
            "wrist": rng.integers(256, size=(9, 7, 3), dtype=np.uint8),
            "mask": rng.integers(256, size=(9, 7, 1), dtype=np.uint8),
            "millimetres": rng.integers(2**16, size=(9, 7, 1), dtype=np.uint16),
            "metres": rng.normal(size=(9, 7, 1)).astype(np.float32),
            "state": rng.normal(size=(2, 3)).astype(np.float32),
            "fine": rng.normal(size=4),
            "coarse": rng.normal(size=4),
            "counts": rng.integers(-9, 9, size=3, dtype=np.int32),
            "label": index % 3,
        },
        "action": {"move": rng.normal(size=3).astype(np.float32), "grip": bool(index % 2)},
        "language_instruction": f"öffne {index}",
        "reward": float(index),
        "discount": 1.0,
        "is_first": index == 0,
        "is_last": index == length - 1,
        "is_terminal": index == length - 1 and length % 2 == 1,
    }


class Arm(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")
    pkg_dir_path = Path(__file__).parent

    def _info(self):
        kinds = tfds.features
        observation = {
            "image": kinds.Image(shape=(48, 64, 3), encoding_format="jpeg"),
            "wrist": kinds.Image(shape=(None, None, 3), encoding_format="png"),
            "mask": kinds.Image(shape=(9, 7, 1)),
            "millimetres": kinds.Image(shape=(9, 7, 1), dtype=np.uint16),
            "metres": kinds.Image(shape=(9, 7, 1), dtype=np.float32),
            "state": kinds.Tensor(shape=(2, 3), dtype=np.float32),
            "fine": kinds.Tensor(shape=(4,), dtype=np.float64, encoding="zlib"),
            "coarse": kinds.Tensor(shape=(4,), dtype=np.float64),
            "counts": kinds.Tensor(shape=(3,), dtype=np.int32, encoding="bytes"),
            "label": kinds.ClassLabel(num_classes=3),
        }
        steps = {
            "observation": observation,
            "action": {"move": kinds.Tensor(shape=(3,), dtype=np.float32), "grip": np.bool_},
            "language_instruction": kinds.Text(),
            "reward": kinds.Scalar(np.float32),
            "discount": np.float32,
            **dict.fromkeys(["is_first", "is_last", "is_terminal"], np.bool_),
        }
        episode = {"steps": kinds.Dataset(steps), "episode_metadata": {"file_path": kinds.Text()}}
        return self.dataset_info_from_configs(features=kinds.FeaturesDict(episode))

    def _split_generators(self, manager):
        return {split: self._generate_examples(lengths) for split, lengths in LENGTHS.items()}

    def _generate_examples(self, lengths):
        rng = np.random.default_rng(0)
        for number, length in enumerate(lengths):
            steps = [step(rng, index, length) for index in range(length)]
            yield number, {"steps": steps, "episode_metadata": {"file_path": f"run {number}"}}


def flat(nest, prefix=""):
    for key, value in nest.items():
        yield from (
            flat(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, value)]
        )


def main(folder):
    builder = Arm(data_dir=folder)
    config = tfds.download.DownloadConfig(num_shards=2, try_download_gcs=False)
    builder.download_and_prepare(download_config=config)
    in_order = tfds.ReadConfig(interleave_cycle_length=1)
    rows = [
        dict(flat(each | {"episode_metadata": episode["episode_metadata"]}))
        for episode in tfds.as_numpy(builder.as_dataset("train", read_config=in_order))
        for each in episode["steps"]
    ]
    np.savez(folder / "read.npz", **{key: [row[key] for row in rows] for key in rows[0]})


if __name__ == "__main__":
    main(Path(sys.argv[1]))
