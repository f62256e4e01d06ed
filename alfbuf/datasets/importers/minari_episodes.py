"""Reading every step of a Minari dataset, in any of its formats.

In the arrow and parquet formats a long episode is stored in pieces. Before its 0.6, Minari stored
them in any order, and read each as a whole episode. These formats are therefore read here.
"""

import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from alfbuf import nest
from alfbuf.errors import FormatError
from alfbuf.nest.structure import Nest
from alfbuf.system.memory import Array

_PIECE_ROWS = 32_768  # pyarrow cuts what it writes into pieces of this many rows
_KEEPS_ORDER_SINCE = (0, 6)  # the version of Minari that wrote the dataset
_TABLE_FORMATS = ("arrow", "parquet")


def read_episodes(dataset: Any) -> Iterator[Any]:
    """Each episode of a ``MinariDataset``, as an ``EpisodeData``.

    Raises:
        FormatError: if the steps that were read are not as many as the dataset says.
    """
    episodes = dataset
    if dataset.storage.FORMAT in _TABLE_FORMATS:
        episodes = (_read_table(dataset, int(index)) for index in dataset.episode_indices)
    steps = 0
    for episode in episodes:
        steps += len(episode.rewards)
        yield episode
    if steps != dataset.total_steps:
        raise FormatError(
            f"{dataset.id} is damaged: its episodes hold {steps:,} steps, "
            f"and its total_steps is {dataset.total_steps:,}"
        )


def read_rewards(dataset: Any) -> Iterator[Array]:
    """The rewards of all episodes, in parts, with no observation decoded."""
    if dataset.storage.FORMAT in _TABLE_FORMATS:
        for index in dataset.episode_indices:
            for piece in _pieces_in_order(dataset, int(index), ["rewards"]):
                yield _decode(piece["rewards"], None)
        return
    import h5py

    with h5py.File(Path(dataset.storage.data_path, "main_data.hdf5"), "r") as file:
        for index in dataset.episode_indices:
            yield file[f"episode_{index}/rewards"][()]


def _read_table(dataset: Any, index: int) -> Any:
    from minari import EpisodeData

    pieces = _pieces_in_order(dataset, index)

    def column(name: str, space: Any = None) -> Nest:
        parts = [_decode(piece[name], space) for piece in pieces]
        return nest.map_structure(lambda *leaves: np.concatenate(leaves), *parts)

    infos = {}
    if "infos" in pieces[0].schema.names:
        parts = [_decode_infos(piece["infos"]) for piece in pieces]
        infos = nest.map_structure(lambda *leaves: np.concatenate(leaves), *parts)
    # The last row holds the final observation. Its other columns are padding.
    actions = column("actions", dataset.action_space)
    return EpisodeData(
        id=index,
        observations=column("observations", dataset.observation_space),
        actions=nest.map_structure(lambda leaf: leaf[:-1], actions),
        rewards=column("rewards")[:-1],
        terminations=column("terminations")[:-1],
        truncations=column("truncations")[:-1],
        infos=infos,
    )


def _pieces_in_order(dataset: Any, index: int, columns: list[str] | None = None) -> list[Any]:
    """An episode's record batches, first to last.

    Before Minari 0.6, pyarrow's threads stored them in any order, and no column numbers the rows.
    Only the last piece is short. So there the order of two can be told, but not that of more.
    """
    import pyarrow.dataset

    folder = Path(dataset.storage.data_path, str(index))
    try:
        stored = pyarrow.dataset.dataset(
            folder, format=dataset.storage.FORMAT, ignore_prefixes=["_", ".", "metadata.json"]
        )
        pieces = []
        if stored.files:
            pieces = list(stored.to_batches(columns=columns, batch_size=2**30, use_threads=False))
    except (OSError, pyarrow.ArrowInvalid) as error:
        raise FormatError(f"episode {index} of {dataset.id} cannot be read: {error!r}") from None
    if not pieces:
        raise FormatError(f"episode {index} of {dataset.id} has no rows in {folder}")
    version = tuple(map(int, re.findall(r"\d+", dataset.minari_version)))
    if version >= _KEEPS_ORDER_SINCE:
        return pieces
    pieces.sort(key=len, reverse=True)
    if len(pieces) == 1 or (len(pieces) == 2 and len(pieces[0]) == _PIECE_ROWS > len(pieces[1])):
        return pieces
    raise FormatError(
        f"episode {index} of {dataset.id} is stored in {len(pieces)} pieces, and their order was "
        f"not recorded. Episodes of more than {2 * _PIECE_ROWS - 2:,} steps must be written by "
        'Minari 0.6 or later, or with data_format="hdf5"'
    )


def _decode(values: Any, space: Any) -> Nest:
    """A pyarrow array as a nest of NumPy arrays ``[rows, ...]``. `space` is None for scalars."""
    import pyarrow
    from PIL import Image

    if isinstance(space, spaces.Dict):
        return {key: _decode(values.field(key), part) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_decode(values.field(str(i)), part) for i, part in enumerate(space))
    if pyarrow.types.is_binary(values.type):
        return np.stack([np.asarray(Image.open(io.BytesIO(jpeg))) for jpeg in values.to_pylist()])
    if pyarrow.types.is_fixed_size_list(values.type):
        return values.flatten().to_numpy(zero_copy_only=False).reshape(len(values), *space.shape)
    return values.to_numpy(zero_copy_only=False)


def _decode_infos(values: Any) -> dict[str, Any]:
    """A pyarrow struct as a nest of arrays. An array's shape is in its field's metadata."""
    import pyarrow

    infos: dict[str, Any] = {}
    for index, field in enumerate(values.type):
        column = values.field(index)
        if pyarrow.types.is_struct(field.type):
            infos[field.name] = _decode_infos(column)
        elif pyarrow.types.is_fixed_size_list(field.type):
            sizes = (field.metadata or {}).get(b"shape", b"-1")
            shape = [int(size) for size in sizes.split(b",") if size]
            flat = column.flatten().to_numpy(zero_copy_only=False)
            infos[field.name] = flat.reshape(len(column), *shape)
        else:
            infos[field.name] = column.to_numpy(zero_copy_only=False)
    return infos
