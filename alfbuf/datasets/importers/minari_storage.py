"""Reading every step of a Minari dataset, in any of its formats.

In the arrow and parquet formats, a long episode is stored in several record batches. Before its
release 0.6, Minari stored them in any order, and read each as a whole episode. These formats are
therefore read here, and only HDF5 is left to Minari.
"""

import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import spaces

from alfbuf import nest
from alfbuf.errors import FormatError
from alfbuf.nest.structure import Nest
from alfbuf.system.memory import Array

if TYPE_CHECKING:
    import minari
    import pyarrow

_BATCH_ROWS = 32_768  # pyarrow cuts what it writes into record batches of this many rows
_UNLIMITED_ROWS = 2**30  # as a batch_size, it keeps pyarrow from cutting them again
_KEEPS_ORDER_SINCE = (0, 6)  # the version of Minari that wrote the dataset
_TABLE_FORMATS = ("arrow", "parquet")


def read_episodes(dataset: "minari.MinariDataset") -> Iterator["minari.EpisodeData"]:
    """Yields each episode of a dataset.

    Raises:
        FormatError: if the steps that were read are not as many as the dataset says.
    """
    episodes = dataset
    if dataset.storage.FORMAT in _TABLE_FORMATS:
        episodes = (_read_episode_table(dataset, int(index)) for index in dataset.episode_indices)
    steps = 0
    for episode in episodes:
        steps += len(episode.rewards)
        yield episode
    if steps != dataset.total_steps:
        raise FormatError(
            f"{dataset.id} is damaged: its episodes hold {steps:,} steps, "
            f"and its total_steps is {dataset.total_steps:,}"
        )


def read_rewards(dataset: "minari.MinariDataset") -> Iterator[Array]:
    """Yields the rewards of all episodes, in parts, and decodes no observation."""
    if dataset.storage.FORMAT in _TABLE_FORMATS:
        for index in dataset.episode_indices:
            for batch in _batches_in_order(dataset, int(index), ["rewards"]):
                yield _decode(batch["rewards"], None)
        return
    import h5py

    with h5py.File(Path(dataset.storage.data_path, "main_data.hdf5"), "r") as file:
        for index in dataset.episode_indices:
            yield file[f"episode_{index}/rewards"][()]


def _read_episode_table(dataset: "minari.MinariDataset", index: int) -> "minari.EpisodeData":
    """Reads one episode of a dataset in the format arrow or parquet."""
    from minari import EpisodeData

    batches = _batches_in_order(dataset, index)

    def column(name: str, space: spaces.Space[Any] | None = None) -> Nest:
        return _concatenate([_decode(batch[name], space) for batch in batches])

    infos = {}
    if "infos" in batches[0].schema.names:
        infos = _concatenate([_decode_infos(batch["infos"]) for batch in batches])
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


def _concatenate(parts: list[Nest]) -> Nest:
    return nest.map_structure(lambda *leaves: np.concatenate(leaves), *parts)


def _batches_in_order(
    dataset: "minari.MinariDataset", index: int, columns: list[str] | None = None
) -> list["pyarrow.RecordBatch"]:
    """Returns an episode's record batches, first to last, with `columns` or by default all.

    Before Minari 0.6, pyarrow's threads stored them in any order, and no column numbers the rows.
    Only the last batch is short. So there the order of two can be told, but not that of more.
    """
    import pyarrow.dataset

    folder = Path(dataset.storage.data_path, str(index))
    try:
        stored = pyarrow.dataset.dataset(
            folder, format=dataset.storage.FORMAT, ignore_prefixes=["_", ".", "metadata.json"]
        )
        batches = []
        if stored.files:
            batches = list(
                stored.to_batches(columns=columns, batch_size=_UNLIMITED_ROWS, use_threads=False)
            )
    except (OSError, pyarrow.ArrowInvalid) as error:
        raise FormatError(f"episode {index} of {dataset.id} cannot be read: {error!r}") from None
    if not batches:
        raise FormatError(f"episode {index} of {dataset.id} has no rows in {folder}")
    version = tuple(int(number) for number in re.findall(r"\d+", dataset.minari_version))
    if version >= _KEEPS_ORDER_SINCE:
        return batches
    batches.sort(key=len, reverse=True)
    lengths = [len(batch) for batch in batches]
    is_full_and_short = len(lengths) == 2 and lengths[0] == _BATCH_ROWS and lengths[1] < _BATCH_ROWS
    if len(batches) == 1 or is_full_and_short:
        return batches
    raise FormatError(
        f"episode {index} of {dataset.id} is stored in {len(batches)} pieces, and their order was "
        f"not recorded. Episodes of more than {2 * _BATCH_ROWS - 2:,} steps must be written by "
        'Minari 0.6 or later, or with data_format="hdf5"'
    )


def _decode(values: "pyarrow.Array", space: Any) -> Nest:
    """Returns a column as a nest of arrays ``[rows, ...]``. Its `space` is None for scalars."""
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


def _decode_infos(values: "pyarrow.StructArray") -> dict[str, Nest]:
    """Returns the column of infos as a nest of arrays. Their shapes are in pyarrow's metadata."""
    import pyarrow

    infos: dict[str, Nest] = {}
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
