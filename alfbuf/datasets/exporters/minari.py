"""Writing a buffer's episodes as a Minari dataset."""

import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from alfbuf.datasets.exporters.episodes import (
    EpisodeChoice,
    StoredEpisode,
    layout_to_export,
    list_stored_episodes,
)
from alfbuf.datasets.exporters.minari_episodes import EpisodeReader
from alfbuf.datasets.minari_format import holds_exactly, spec_of_space, with_progress_bar
from alfbuf.datasets.paths import nest_by_dots
from alfbuf.errors import DTypeError, InvalidValueError, NotEnoughDataError, ShapeError
from alfbuf.extras import needs_extra
from alfbuf.nest.structure import Nest, children, is_nested
from alfbuf.replay.replay_buffer import ReplayBuffer
from alfbuf.store.record import Record
from alfbuf.system.memory import Array

if TYPE_CHECKING:
    import gymnasium
    import minari
    from minari.data_collector import EpisodeBuffer


def write_minari_dataset(
    buffer: ReplayBuffer,
    dataset_id: str,
    episodes: EpisodeChoice | None,
    action: str,
    exclude: Sequence[str],
    progress: bool,
    options: dict[str, Any],
) -> "minari.MinariDataset":
    """Does the work of `to_minari`, which describes the arguments."""
    with needs_extra("minari"):
        import minari
        from minari.storage import get_dataset_path

    layout = layout_to_export(buffer, "to_minari")
    _require_valid_id(dataset_id)
    _require_spaces(options)
    folder = get_dataset_path(dataset_id)
    if folder.exists():
        raise InvalidValueError(f"the dataset {dataset_id} exists already, in {folder}")
    engine = buffer.internals.engine
    reader = EpisodeReader(engine, layout, action, exclude)

    with buffer.frozen():
        chosen = list_stored_episodes(engine, episodes)
        try:
            with needs_extra("minari"):  # Minari imports the library of a format only now
                options = {"jpeg_encoding": False} | options
                dataset = minari.create_dataset_from_buffers(dataset_id, [], **options)
            is_hdf5 = dataset.storage.FORMAT == "hdf5"
            record = engine.store.record
            observations = _SpaceField(
                record, layout.observation, dataset.observation_space, is_hdf5
            )
            actions = _SpaceField(record, action, dataset.action_space, is_hdf5)
            if is_hdf5:
                _require_hdf5_names(nest_by_dots(reader.info_paths))
            counted = with_progress_bar(chosen, len(chosen), dataset_id, progress)
            dataset.storage.update_episodes(_read_episodes(counted, reader, observations, actions))
            if not dataset.storage.total_episodes:
                raise NotEnoughDataError("the buffer holds no whole transition")
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
    return minari.MinariDataset(dataset.storage)


def _require_valid_id(dataset_id: str) -> None:
    from minari.dataset.minari_dataset import parse_dataset_id

    try:
        parse_dataset_id(dataset_id)
    except (TypeError, ValueError):  # the first is Minari's answer to a missing version
        raise InvalidValueError(
            "expected an id such as 'name-v0' or 'namespace/name-v0', with no spaces and a "
            f"namespace of two or more characters, got {dataset_id!r}"
        ) from None


def _require_spaces(options: Mapping[str, object]) -> None:
    has_spaces = all(options.get(key) is not None for key in ("observation_space", "action_space"))
    if options.get("env") is None and not has_spaces:
        raise InvalidValueError(
            "Minari needs the spaces: pass env=, or both observation_space= and action_space="
        )


class _SpaceField:
    """The field at `path`, which Minari is to store as the values of `space`.

    Making one checks the field's shapes and dtypes against the space.
    """

    def __init__(
        self, record: Record, path: str, space: "gymnasium.Space[Any]", is_hdf5: bool
    ) -> None:
        field = record.part(path)
        self._space = Record(spec_of_space(space, path), path)
        self._is_hdf5 = is_hdf5
        if is_hdf5:
            _require_hdf5_names(self._space.spec)
        space_specs = field.flatten(self._space.spec)
        for leaf, stored, spec in zip(field.paths, field.specs, space_specs, strict=True):
            if stored.shape != spec.shape:
                raise ShapeError(
                    f"field {leaf!r} has shape {stored.shape}, and its space {spec.shape}"
                )
            if spec.is_discrete and not stored.is_discrete:
                raise DTypeError(f"field {leaf!r} is {stored.dtype}, and its space {spec.dtype}")

    def in_containers_of_space(self, values: Nest) -> Nest:
        """Returns the field's values in the space's dicts and tuples, if Minari will keep them."""
        leaves = self._space.flatten(values)
        for leaf, array, spec in zip(self._space.paths, leaves, self._space.specs, strict=True):
            # HDF5 keeps a field's own dtype, and the other formats take that of its space.
            if not self._is_hdf5 and not holds_exactly(spec.dtype, array):
                raise DTypeError(
                    f"field {leaf!r} has values that its space's {spec.dtype} would change: "
                    f"give the space the dtype {array.dtype}, or pass data_format='hdf5'"
                )
        return self._space.pack(leaves)


def _read_episodes(
    episodes: Iterable[StoredEpisode],
    reader: EpisodeReader,
    observations: _SpaceField,
    actions: _SpaceField,
) -> Iterator["EpisodeBuffer"]:
    """Yields each episode that has a step, as Minari's storage takes it."""
    from minari.data_collector import EpisodeBuffer

    for stored in episodes:
        episode = reader.read(stored)
        if not len(episode.rewards):
            continue
        yield EpisodeBuffer(
            observations=observations.in_containers_of_space(episode.observations),
            actions=actions.in_containers_of_space(episode.actions),
            rewards=episode.rewards,
            terminations=episode.terminations,
            truncations=episode.truncations,
            infos=_nested_infos(episode.infos),
        )


def _nested_infos(columns: Mapping[str, Array]) -> Nest:
    """Returns the infos as nested dicts, or None if there are none."""
    # Minari reads single values back from arrow and parquet only if it was given them as lists.
    infos = {key: list(values) if values.ndim == 1 else values for key, values in columns.items()}
    return nest_by_dots(infos) or None


def _require_hdf5_names(node: Nest) -> None:
    """Refuses a key that HDF5 would take for a path, since Minari could not read that back."""
    if not is_nested(node):
        return
    for key, child in children(node).items():
        if key in ("", ".") or "/" in str(key) or "\0" in str(key):
            raise InvalidValueError(
                f"HDF5 cannot hold the key {key!r}: rename it, or pass data_format='arrow'"
            )
        _require_hdf5_names(child)
