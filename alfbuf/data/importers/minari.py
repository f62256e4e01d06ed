"""Minari's datasets, in which each episode has one observation more than it has steps."""

import contextlib
import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from alfbuf import nest
from alfbuf.data.importers import hdf5
from alfbuf.data.importers.source import Piece, Source, count_rows, pieces_of
from alfbuf.errors import FormatError, InvalidValueError
from alfbuf.extras import needs_extra
from alfbuf.nest.structure import Nest, join_path
from alfbuf.replay.episodes import Episodes
from alfbuf.specs import TensorSpec

METADATA = "metadata.json"


def read(path: Path, stack: contextlib.ExitStack) -> Source:
    """For a dataset's folder, or the folder ``data`` in it."""
    with needs_extra("minari"):
        import minari

        from alfbuf.data.minari_episodes import read_episodes

    folder = path if (path / METADATA).exists() else path / "data"
    if {"observation_space", "action_space"} - json.loads((folder / METADATA).read_bytes()).keys():
        raise FormatError(
            f"{path} does not list its spaces, and Minari would run the code that it names to find "
            "them. If you trust it, load it with Minari and pass it to alfbuf.data.from_minari"
        )
    for file in folder.glob("*.hdf5"):
        hdf5.open_file(file).close()
    dataset = minari.MinariDataset(folder)
    return source_of(dataset, lambda: read_episodes(dataset))


def source_of(dataset: Any, episodes: Callable[[], Iterable[Any]]) -> Source:
    """For a ``MinariDataset``, and a function that reads its episodes."""
    spec = {
        "observation": spec_of(dataset.observation_space, "observation"),
        "action": spec_of(dataset.action_space, "action"),
        "reward": TensorSpec(()),
        "terminated": TensorSpec((), torch.bool),
        "truncated": TensorSpec((), torch.bool),
    }

    def pieces() -> Iterator[Piece]:
        for episode in episodes():
            origin = f"episode {episode.id} of {dataset.id}"
            columns = _columns(episode, origin)
            yield from pieces_of(columns, origin, 0, count_rows(columns, origin))

    rows, left_out = dataset.total_steps + dataset.total_episodes, {"infos": "not read"}
    return Source("Minari", Episodes("next_step"), rows, pieces, left_out, spec)


def spec_of(space: Any, path: str) -> Nest:
    from gymnasium import spaces

    if isinstance(space, spaces.Dict):
        return {key: spec_of(part, join_path(path, key)) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(spec_of(part, join_path(path, i)) for i, part in enumerate(space))
    if space.shape is None:
        raise InvalidValueError(f"the space of {path!r} has no fixed shape and dtype: {space!r}")
    return TensorSpec(space.shape, space.dtype)


def _columns(episode: Any, origin: str) -> Nest:
    """An episode's rows, the last of which is its final row."""
    flags = [np.asarray(each, bool) for each in (episode.terminations, episode.truncations)]
    if early := np.flatnonzero(flags[0][:-1]).tolist() + np.flatnonzero(flags[1][:-1]).tolist():
        raise InvalidValueError(f"{origin}: row {min(early)} of {len(flags[0])} has a flag set")
    steps = {"action": episode.actions, "reward": episode.rewards}
    steps |= {"terminated": flags[0], "truncated": flags[1]}
    padded = nest.map_structure(
        lambda leaf: np.concatenate([leaf, np.zeros((1, *leaf.shape[1:]), leaf.dtype)]), steps
    )
    return padded | {"observation": episode.observations}
