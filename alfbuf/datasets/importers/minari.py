"""Minari's datasets, in which each episode has one observation more than it has steps."""

import contextlib
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch

from alfbuf import nest
from alfbuf.byte_specs import TextSpec
from alfbuf.datasets.importers import hdf5
from alfbuf.datasets.importers.columns import (
    NOT_FOR_EACH_ROW,
    Unreadable,
    as_texts,
    count_rows,
    is_numeric,
    require_readable,
)
from alfbuf.datasets.importers.error_context import prefixing_errors
from alfbuf.datasets.importers.metadata import parse_if_json
from alfbuf.datasets.importers.source import Piece, Source, read_pieces
from alfbuf.datasets.minari_format import (
    INFOS,
    holds_exactly,
    spec_of_space,
    with_blank_row,
    with_progress_bar,
)
from alfbuf.datasets.paths import as_path_list, drop_excluded, lookup, nest_by_dots
from alfbuf.errors import FormatError, InvalidValueError
from alfbuf.extras import needs_extra
from alfbuf.nest.structure import Nest
from alfbuf.replay.episodes import Episodes
from alfbuf.specs import TensorSpec
from alfbuf.store.record import is_within
from alfbuf.system.memory import Array

if TYPE_CHECKING:
    import minari

METADATA_FILE = "metadata.json"

_FORMAT_NAME = "Minari"
_SPACE_KEYS = ("observation_space", "action_space")
# The items of that file that are not copied, since the buffer's own name, spec and rows say more.
_UNCOPIED_KEYS = (
    *_SPACE_KEYS,
    "dataset_id",
    "total_episodes",
    "total_steps",
    "data_format",
    "jpeg_encoding",
    "dataset_size",
)


def read(path: Path, stack: contextlib.ExitStack, *, exclude: Sequence[str] = ()) -> Source:
    """Reads a dataset's folder, or the folder ``data`` in it, and runs no code that it names."""
    with needs_extra("minari"):
        import minari

    folder = path if (path / METADATA_FILE).exists() else path / "data"
    listed_keys = json.loads((folder / METADATA_FILE).read_bytes()).keys()
    if any(key not in listed_keys for key in _SPACE_KEYS):
        raise FormatError(
            f"{path} does not list its spaces, and Minari would run the code that it names to find "
            "them. If you trust it, load it with Minari and pass it to alfbuf.data.from_minari"
        )
    for file in folder.glob("*.hdf5"):
        hdf5.open_file(file).close()  # refuses one that points to other files
    return source_of_dataset(minari.MinariDataset(folder), exclude)


def as_dataset(dataset: "minari.MinariDataset | str") -> "minari.MinariDataset":
    """Returns a caller's dataset. If that is an id, it loads the local dataset of that id."""
    with needs_extra("minari"):
        import minari

        if isinstance(dataset, str):
            try:
                dataset = minari.load_dataset(dataset)
            except FileNotFoundError:
                raise FileNotFoundError(
                    f"there is no local dataset {dataset!r}, and from_minari downloads nothing: "
                    f"call minari.download_dataset({dataset!r}) first"
                ) from None
    if not isinstance(dataset, minari.MinariDataset):
        raise InvalidValueError(f"expected a MinariDataset or its id, got {dataset!r:.80}")
    return dataset


def source_of_dataset(
    dataset: "minari.MinariDataset",
    exclude: Sequence[str],
    reward_dtype: torch.dtype | str | None = None,
    progress: bool = False,
) -> Source:
    """Makes the source for a dataset that Minari has opened. `from_minari` describes the options.

    The spaces give the specs of the observation and the action, and the first episode those of the
    infos.
    """
    with needs_extra("minari"):
        from alfbuf.datasets.importers.minari_storage import read_episodes, read_rewards

    excluded = as_path_list(exclude)
    for field in excluded:
        if not is_within(field, INFOS):
            raise InvalidValueError(f"exclude takes only 'infos' or its fields, got {field!r}")
    left_out = {"seeds and reset options": NOT_FOR_EACH_ROW}
    spec = {
        "observation": spec_of_space(dataset.observation_space, "observation"),
        "action": spec_of_space(dataset.action_space, "action"),
        "reward": TensorSpec((), reward_dtype or _narrowest_exact_dtype(read_rewards(dataset))),
        "terminated": TensorSpec((), torch.bool),
        "truncated": TensorSpec((), torch.bool),
    }
    info_specs: dict[str, TensorSpec] = {}
    first = next(read_episodes(dataset), None)
    if first is not None:
        spec["observation"] = nest.map_structure(_widened, spec["observation"], first.observations)
        spec["action"] = nest.map_structure(_widened, spec["action"], first.actions)
        with prefixing_errors(dataset.id):
            first_infos = _kept_infos(first, excluded, left_out)
            info_specs = {path: _spec_of_info(values) for path, values in first_infos.items()}

    def pieces() -> Iterator[Piece]:
        episodes = with_progress_bar(read_episodes(dataset), len(dataset), dataset.id, progress)
        for episode in episodes:
            origin = f"episode {episode.id} of {dataset.id}"
            with prefixing_errors(origin):
                infos = _kept_infos(episode, excluded, left_out)
                _require_info_specs(infos, info_specs)
            columns = _columns_without_infos(episode, origin) | nest_by_dots(infos)
            yield from read_pieces(columns, origin, 0, count_rows(columns, origin))

    return Source(
        _FORMAT_NAME,
        Episodes("next_step"),
        dataset.total_steps + dataset.total_episodes,
        pieces,
        left_out,
        spec=spec | nest_by_dots(info_specs),
        metadata=_metadata_of(dataset),
    )


def _metadata_of(dataset: "minari.MinariDataset") -> dict[str, object]:
    stored = json.loads(Path(dataset.storage.data_path, METADATA_FILE).read_bytes())
    attributes = {key: value for key, value in stored.items() if key not in _UNCOPIED_KEYS}
    env_spec = parse_if_json(attributes.pop("env_spec", None))
    return {
        "format": _FORMAT_NAME,
        "dataset": dataset.id,
        "env_id": lookup(env_spec, "id"),
        "env_spec": env_spec,
        "attributes": attributes,
    }


def _narrowest_exact_dtype(rewards: Iterable[Array]) -> torch.dtype:
    """Returns float32 if that holds all rewards exactly, and otherwise float64.

    Minari stores Python's floats as float64, even where they are all 0 and 1.
    """
    is_exact = all(holds_exactly(torch.float32, each) for each in rewards)
    return torch.float32 if is_exact else torch.float64


def _widened(spec: TensorSpec, values: Array) -> TensorSpec:
    """Returns `spec`, but with the dtype of `values` if its own would round them.

    In HDF5, Minari stores the floats that the env gave, which may be wider than its space's.
    """
    if spec.is_discrete or values.dtype.kind != "f" or holds_exactly(spec.dtype, values):
        return spec
    return TensorSpec(spec.shape, values.dtype)


def _columns_without_infos(episode: "minari.EpisodeData", origin: str) -> dict[str, Nest]:
    """Returns an episode's rows. The last is its final row, which has only an observation."""
    terminated = np.asarray(episode.terminations, bool)
    truncated = np.asarray(episode.truncations, bool)
    early_rows = [*np.flatnonzero(terminated[:-1]), *np.flatnonzero(truncated[:-1])]
    if early_rows:
        raise InvalidValueError(
            f"{origin}: row {min(early_rows)} of {len(terminated)} has a flag set"
        )
    steps = {
        "action": episode.actions,
        "reward": episode.rewards,
        "terminated": terminated,
        "truncated": truncated,
    }
    return {**nest.map_structure(with_blank_row, steps), "observation": episode.observations}


def _kept_infos(
    episode: "minari.EpisodeData", excluded: Sequence[str], left_out: dict[str, str]
) -> dict[str, Array]:
    """Returns an episode's infos that are not excluded, by path, with a value for each row."""
    infos = _flatten_infos(episode.infos or {}, INFOS, len(episode.rewards))
    # A field may be in only some episodes, so one that this episode lacks is no mistake.
    present = [field for field in excluded if any(is_within(path, field) for path in infos)]
    return require_readable(drop_excluded(infos, present, left_out))


def _flatten_infos(
    infos: Mapping[str, Nest], prefix: str, steps: int
) -> dict[str, Array | Unreadable]:
    columns: dict[str, Array | Unreadable] = {}
    for key, value in infos.items():
        path = f"{prefix}.{key}"
        if isinstance(value, dict):
            columns |= _flatten_infos(value, path, steps)
        else:
            columns[path] = _info_column(np.asarray(value), steps)
    return columns


def _info_column(values: Array, steps: int) -> Array | Unreadable:
    """Returns one info with ``steps + 1`` rows. If it lacks the last, a blank one is added."""
    if values.shape[:1] not in [(steps,), (steps + 1,)]:
        return Unreadable(f"has the shape {values.shape}, in an episode of {steps:,} steps")
    if not is_numeric(values):
        if values.ndim != 1 or not all(isinstance(each, str | bytes) for each in values):
            return Unreadable("holds neither numbers nor text")
        values = as_texts(values)
    return values if len(values) > steps else with_blank_row(values)


def _spec_of_info(values: Array) -> TensorSpec:
    return TensorSpec(values.shape[1:], values.dtype) if is_numeric(values) else TextSpec()


def _require_info_specs(infos: Mapping[str, Array], specs: Mapping[str, TensorSpec]) -> None:
    """Raises unless an episode's infos fit `specs`, which are those of the first episode."""
    for path in sorted(infos.keys() | specs.keys()):
        wanted = specs.get(path)
        found = _spec_of_info(infos[path]) if path in infos else None
        if found == wanted:
            continue
        # An info that is 0 in one episode and 0.5 in another is stored in two dtypes.
        if type(found) is TensorSpec and type(wanted) is TensorSpec:
            is_exact = holds_exactly(wanted.dtype, infos[path])
            if is_exact and found.shape == wanted.shape:
                continue
        raise FormatError(
            f"{path!r} is {found or 'missing'}, and in the first episode {wanted or 'missing'}: "
            f"exclude=[{path!r}] leaves it out"
        )
