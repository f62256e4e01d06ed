"""Filling a fixed share of each batch from a saved dataset."""

from pathlib import Path

import torch

from alfbuf import nest
from alfbuf.errors import ConfigError
from alfbuf.experiments.experience import BufferArguments
from alfbuf.files.loading import load
from alfbuf.nest.structure import Nest
from alfbuf.replay import Normalize, Scaler
from alfbuf.replay.replay_buffer import ReplayBuffer
from alfbuf.store.inputs import as_fraction
from alfbuf.store.record import Record

_REQUIRED_FIELDS = ("observation", "action", "reward", "discount", "next_observation")


class Demonstrations:
    """A dataset from which `share` of each batch of `batch_size` is drawn uniformly.

    It is opened only for training, and is no part of the checkpoint. Its layout and dtypes may
    differ from those of the run's own buffer.

    Attributes:
        per_batch: how many of a batch's samples are demonstrations.
    """

    def __init__(self, path: str, batch_size: int, share: float) -> None:
        self._path = Path(path).expanduser()
        self.per_batch = round(batch_size * as_fraction("OffPolicy.demonstration_share", share))
        if not 0 < self.per_batch < batch_size:
            raise ConfigError(
                f"OffPolicy.demonstration_share is {share}, which leaves a batch of {batch_size} "
                "without demonstrations or without new experience"
            )

    def open(self, run_buffer: BufferArguments) -> None:
        """Loads the dataset with the transforms of the run's buffer, and checks that they fit."""
        setting = f"OffPolicy.demonstrations is {str(self._path)!r}"
        if not (self._path.name and self._path.exists()):
            raise ConfigError(f"{setting}, which does not exist: `alfbuf convert` makes one")
        # The run's own statistics must scale the whole batch, so `append_to` does the scaling.
        transforms = [each for each in run_buffer["transforms"] if not isinstance(each, Normalize)]
        self._buffer: ReplayBuffer = load(
            self._path, selector=None, limiter=None, transforms=transforms
        )

        dataset_spec = self._buffer.output_spec
        run_spec = ReplayBuffer(
            run_buffer["data_spec"], 1, 1, episodes=run_buffer["episodes"], transforms=transforms
        ).output_spec
        self._shared_fields = [
            field for field in run_spec if _shapes(run_spec, field) == _shapes(dataset_spec, field)
        ]
        for field in _REQUIRED_FIELDS:
            if field not in self._shared_fields:
                raise ConfigError(
                    f"{setting}, which does not fit the env: its {field} has the shapes "
                    f"{_shapes(dataset_spec, field)}, and the env's has {_shapes(run_spec, field)}"
                )
        if not self._buffer.can_sample():
            raise ConfigError(f"{setting}, which has no step to learn from")

    def seed(self, seed: int) -> None:
        store = self._buffer.internals.store
        with store.lock:
            store.seed(seed)

    def append_to(self, batch: Nest, scaler: Scaler | None) -> Nest:
        """Returns the samples of `batch`, followed by `per_batch` demonstrations.

        The result has only the fields that both have, in the dtypes of `batch`. `scaler` is applied
        to the demonstrations.
        """
        demonstrations, _ = self._buffer.get_batch(self.per_batch)
        if scaler is not None:
            demonstrations = scaler(demonstrations)
        demonstrations_by_path = dict(nest.flatten_with_path(demonstrations))
        shared = {field: batch[field] for field in self._shared_fields}
        joined = [
            torch.cat([leaf, demonstrations_by_path[path].to(leaf.dtype)])
            for path, leaf in nest.flatten_with_path(shared)
        ]
        return nest.pack_sequence_as(shared, joined)


def _shapes(spec: Nest, field: str) -> dict[str, tuple[int, ...]]:
    """Returns the shape of each leaf of `field`, by path. It is empty if `spec` lacks the field."""
    return {field + path: tuple(shape) for path, shape, _ in Record(spec).shapes(field)}
