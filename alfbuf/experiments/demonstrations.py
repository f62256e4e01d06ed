"""A fixed share of each batch from a saved dataset."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from alfbuf import nest
from alfbuf.errors import ConfigError
from alfbuf.files.loading import load
from alfbuf.nest.structure import Nest
from alfbuf.replay import Normalize, Scaler
from alfbuf.replay.replay_buffer import ReplayBuffer
from alfbuf.store.inputs import as_fraction
from alfbuf.store.record import Record

_NEEDED = ("observation", "action", "reward", "discount", "next_observation")


def share_of(batch_size: int, share: float) -> int:
    """How many of a batch's samples are demonstrations."""
    size = round(batch_size * as_fraction("OffPolicy.demonstration_share", share))
    if not 0 < size < batch_size:
        raise ConfigError(
            f"OffPolicy.demonstration_share is {share}, which leaves a batch of {batch_size} "
            "without demonstrations or without new experience"
        )
    return size


class Demonstrations:
    """A dataset, which is opened only for training, and is no part of the checkpoint.

    Its layout and dtypes may differ from those of the run's own buffer.
    """

    def __init__(self, path: str) -> None:
        self._path = Path(path).expanduser()

    def open(self, own: Mapping[str, Any]) -> None:
        """Takes the arguments of the run's own buffer."""
        named = f"OffPolicy.demonstrations is {str(self._path)!r}"
        if not (self._path.name and self._path.exists()):
            raise ConfigError(f"{named}, which does not exist: `alfbuf convert` makes one")
        # The run's own statistics must scale both halves of a batch.
        transforms = [each for each in own["transforms"] if not isinstance(each, Normalize)]
        self._buffer: ReplayBuffer = load(
            self._path, selector=None, limiter=None, transforms=transforms
        )
        like_ours = ReplayBuffer(
            own["data_spec"], 1, 1, episodes=own["episodes"], transforms=transforms
        )
        ours = like_ours.output_spec
        theirs = self._buffer.output_spec
        self._fields = [key for key in ours if _shapes(ours, key) == _shapes(theirs, key)]
        for key in _NEEDED:
            if key not in self._fields:
                raise ConfigError(
                    f"{named}, which does not fit the env: its {key} has the shapes "
                    f"{_shapes(theirs, key)}, and the env's has {_shapes(ours, key)}"
                )
        if not self._buffer.can_sample():
            raise ConfigError(f"{named}, which has no step to learn from")

    def seed(self, seed: int) -> None:
        with self._buffer.internals.store.lock:
            self._buffer.internals.store.seed(seed)

    def after(self, batch: Nest, size: int, scaler: Scaler | None) -> Nest:
        """`batch` and then `size` demonstrations, with the fields that both have."""
        shown, _ = self._buffer.get_batch(size)
        if scaler is not None:
            shown = scaler(shown)
        leaves = dict(nest.flatten_with_path(shown))
        kept = {key: batch[key] for key in self._fields}
        joined = [
            torch.cat([own, leaves[path].to(own.dtype)])
            for path, own in nest.flatten_with_path(kept)
        ]
        return nest.pack_sequence_as(kept, joined)


def _shapes(spec: Nest, field: str) -> dict[str, tuple[int, ...]]:
    return {field + path: tuple(shape) for path, shape, _ in Record(spec).shapes(field)}
