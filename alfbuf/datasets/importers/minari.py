"""Minari's datasets, in which each episode has one observation more than it has steps."""

import contextlib
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from alfbuf import nest
from alfbuf.byte_specs import TextSpec
from alfbuf.datasets.importers import facts, hdf5
from alfbuf.datasets.importers.source import (
    Columns,
    Piece,
    Source,
    Unreadable,
    as_texts,
    count_rows,
    is_numeric,
    naming,
    nested,
    pieces_of,
    require_readable,
    without,
)
from alfbuf.errors import FormatError, InvalidValueError
from alfbuf.extras import needs_extra
from alfbuf.nest.structure import Nest, join_path
from alfbuf.replay.episodes import Episodes
from alfbuf.specs import TensorSpec
from alfbuf.store.record import is_within
from alfbuf.system.memory import Array

_KIND = "Minari"
METADATA = "metadata.json"
INFOS = "infos"

# What a dataset says of its storage, which the buffer's spec and rows replace.
_STORAGE_KEYS = (
    *("observation_space", "action_space", "total_episodes", "total_steps"),
    *("data_format", "jpeg_encoding", "dataset_size"),
)


def read(path: Path, stack: contextlib.ExitStack, *, exclude: Sequence[str] = ()) -> Source:
    """For a dataset's folder, or the folder ``data`` in it."""
    with needs_extra("minari"):
        import minari

    folder = path if (path / METADATA).exists() else path / "data"
    if {"observation_space", "action_space"} - json.loads((folder / METADATA).read_bytes()).keys():
        raise FormatError(
            f"{path} does not list its spaces, and Minari would run the code that it names to find "
            "them. If you trust it, load it with Minari and pass it to alfbuf.data.from_minari"
        )
    for file in folder.glob("*.hdf5"):
        hdf5.open_file(file).close()
    return source_of(minari.MinariDataset(folder), exclude)


def source_of(
    dataset: Any,
    exclude: Sequence[str],
    reward_dtype: torch.dtype | str | None = None,
    watch: Callable[[Iterable[Any]], Iterable[Any]] = iter,
) -> Source:
    """For a ``MinariDataset``. Each pass over its episodes goes through `watch`."""
    with needs_extra("minari"):
        from alfbuf.datasets.importers.minari_episodes import read_episodes, read_rewards

    excluded = [exclude] if isinstance(exclude, str) else list(exclude)
    if others := [field for field in excluded if not is_within(field, INFOS)]:
        raise InvalidValueError(f"exclude takes only 'infos' or its fields, got {others[0]!r}")
    left_out = {"seeds and reset options": "not one for each row"}
    spec = {
        "observation": spec_of(dataset.observation_space, "observation"),
        "action": spec_of(dataset.action_space, "action"),
        "reward": TensorSpec((), reward_dtype or _reward_dtype(read_rewards(dataset))),
        "terminated": TensorSpec((), torch.bool),
        "truncated": TensorSpec((), torch.bool),
    }

    def infos_of(episode: Any) -> Columns:
        infos = _info_columns(episode.infos or {}, INFOS, len(episode.rewards))
        # A field may be in only some episodes, so one that this episode lacks is no mistake.
        present = [field for field in excluded if any(is_within(path, field) for path in infos)]
        return require_readable(without(infos, present, left_out))

    info_specs: dict[str, TensorSpec] = {}
    if (first := next(read_episodes(dataset), None)) is not None:
        for name, values in (("observation", first.observations), ("action", first.actions)):
            spec[name] = nest.map_structure(_wide_enough, spec[name], values)
        with naming(dataset.id):
            info_specs = {path: _spec_of_info(values) for path, values in infos_of(first).items()}

    def pieces() -> Iterator[Piece]:
        for episode in watch(read_episodes(dataset)):
            origin = f"episode {episode.id} of {dataset.id}"
            with naming(origin):
                infos = infos_of(episode)
                _require_like_the_first(infos, info_specs)
            columns = _columns(episode, origin) | nested(infos)
            yield from pieces_of(columns, origin, 0, count_rows(columns, origin))

    rows = dataset.total_steps + dataset.total_episodes
    spec |= nested(info_specs)
    return Source(_KIND, Episodes("next_step"), rows, pieces, left_out, spec, _facts_of(dataset))


def _facts_of(dataset: Any) -> dict[str, Any]:
    stored = json.loads(Path(dataset.storage.data_path, METADATA).read_bytes())
    attributes = {key: value for key, value in stored.items() if key not in _STORAGE_KEYS}
    attributes.pop("dataset_id", None)
    env_spec = facts.parsed(attributes.pop("env_spec", None))
    return {
        "format": _KIND,
        "dataset": dataset.id,
        "env_id": facts.at(env_spec, "id"),
        "env_spec": env_spec,
        "attributes": attributes,
    }


def spec_of(space: Any, path: str) -> Nest:
    from gymnasium import spaces

    if isinstance(space, spaces.Dict):
        return {key: spec_of(part, join_path(path, key)) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(spec_of(part, join_path(path, i)) for i, part in enumerate(space))
    if space.shape is None:
        raise InvalidValueError(f"the space of {path!r} has no fixed shape and dtype: {space!r}")
    return TensorSpec(space.shape, space.dtype)


def holds_exactly(dtype: torch.dtype, values: Array) -> bool:
    """Whether no value would change on becoming `dtype`."""
    target = torch.empty(0, dtype=dtype, device="cpu").numpy().dtype
    with np.errstate(over="ignore", invalid="ignore"):
        return np.array_equal(values.astype(target), values, equal_nan=True)


def _reward_dtype(rewards: Iterable[Array]) -> torch.dtype:
    """Minari stores Python's floats as float64, even where they are all 0 and 1."""
    is_exact = all(holds_exactly(torch.float32, each) for each in rewards)
    return torch.float32 if is_exact else torch.float64


def _wide_enough(spec: TensorSpec, values: Array) -> TensorSpec:
    """In HDF5, Minari stores the floats that the env gave, which may be wider than its space's."""
    if spec.is_discrete or values.dtype.kind != "f" or holds_exactly(spec.dtype, values):
        return spec
    return TensorSpec(spec.shape, values.dtype)


def _info_columns(infos: dict[str, Any], prefix: str, steps: int) -> Columns:
    """By path, an episode's infos with a value for each of its ``steps + 1`` rows."""
    columns: Columns = {}
    for key, value in infos.items():
        path = f"{prefix}.{key}"
        if isinstance(value, dict):
            columns |= _info_columns(value, path, steps)
        else:
            columns[path] = _info_column(np.asarray(value), steps)
    return columns


def _info_column(values: Array, steps: int) -> Array | Unreadable:
    if values.shape[:1] not in [(steps,), (steps + 1,)]:
        return Unreadable(f"has the shape {values.shape}, in an episode of {steps:,} steps")
    if not is_numeric(values):
        if values.ndim != 1 or not all(isinstance(each, str | bytes) for each in values):
            return Unreadable("holds neither numbers nor text")
        values = as_texts(values)
    return values if len(values) > steps else with_blank_row(values)


def _spec_of_info(values: Array) -> TensorSpec:
    return TensorSpec(values.shape[1:], values.dtype) if is_numeric(values) else TextSpec()


def _require_like_the_first(infos: Columns, specs: dict[str, TensorSpec]) -> None:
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


def with_blank_row(values: Array) -> Array:
    """`values` and then a row of zeros, or an empty text."""
    blank = np.full((1, *values.shape[1:]), "" if values.dtype.hasobject else 0, values.dtype)
    return np.concatenate([values, blank])


def _columns(episode: Any, origin: str) -> Nest:
    """An episode's rows, the last of which is its final row."""
    flags = [np.asarray(each, bool) for each in (episode.terminations, episode.truncations)]
    if early := np.flatnonzero(flags[0][:-1]).tolist() + np.flatnonzero(flags[1][:-1]).tolist():
        raise InvalidValueError(f"{origin}: row {min(early)} of {len(flags[0])} has a flag set")
    steps = {"action": episode.actions, "reward": episode.rewards}
    steps |= {"terminated": flags[0], "truncated": flags[1]}
    return nest.map_structure(with_blank_row, steps) | {"observation": episode.observations}
