"""Minari datasets, in and out."""

import shutil
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from alfbuf import nest
from alfbuf.data.importers.minari import source_of, spec_of
from alfbuf.data.importers.writer import fill
from alfbuf.engine.interface import Engine
from alfbuf.engine.reading import read_rows
from alfbuf.errors import DTypeError, InvalidValueError, NotEnoughDataError, ShapeError
from alfbuf.extras import needs_extra
from alfbuf.nest.structure import Nest, children
from alfbuf.replay.episodes import Episodes, needs_episodes
from alfbuf.replay.replay_buffer import ReplayBuffer
from alfbuf.store.record import Record
from alfbuf.store.store import Store
from alfbuf.store.tensors import as_array
from alfbuf.system.memory import Array


def from_minari(dataset: Any, *, progress: bool = True, **options: Any) -> ReplayBuffer:
    """A `ReplayBuffer` with one env that holds a dataset's episodes, in the layout "next_step".

    Its fields are those of `alfbuf.envs.step_spec`. Infos are left out.

    Args:
        dataset: a ``MinariDataset``, or the id of one that is on this machine.
        progress: show a progress bar.
        **options: for `ReplayBuffer`, such as `transforms`. By default `max_length` just fits; a
            smaller one keeps the newest rows. `data_spec` can choose other dtypes.
    """
    with needs_extra("minari"):
        import minari

        from alfbuf.data.minari_episodes import read_episodes

        if isinstance(dataset, str):
            dataset = minari.load_dataset(dataset)
    if not isinstance(dataset, minari.MinariDataset):
        raise InvalidValueError(f"expected a MinariDataset or its id, got {dataset!r:.80}")
    source = source_of(
        dataset, lambda: _with_bar(read_episodes(dataset), len(dataset), dataset.id, progress)
    )
    return fill(source, progress=False, **options)


def to_minari(
    buffer: ReplayBuffer,
    dataset_id: str,
    *,
    action: str = "action",
    progress: bool = True,
    **options: Any,
) -> Any:
    """Writes a buffer's episodes, env by env, as a new local dataset, and returns that.

    Every stored transition is written. An episode that is open, or was closed without a flag,
    ends as truncated. Others wait while it runs. If it fails, no dataset is left.

    Args:
        buffer: one with `episodes`, in any layout. Transforms are not applied.
        dataset_id: such as ``"cartpole/random-v0"``.
        action: the path of that field.
        progress: show a progress bar.
        **options: for ``minari.create_dataset_from_buffers``. It needs `env`, or both
            `observation_space` and `action_space`. `jpeg_encoding` is off unless you set it.
    """
    with needs_extra("minari"):
        import minari
        from minari.data_collector import EpisodeBuffer
        from minari.dataset.minari_dataset import parse_dataset_id
        from minari.storage import get_dataset_path
    episodes = getattr(buffer, "episodes", None)
    if episodes is None:
        raise needs_episodes("to_minari")
    store = buffer.core_store
    try:
        parse_dataset_id(dataset_id)
    except TypeError:  # Minari's answer to a missing version
        raise InvalidValueError(f"expected an id such as 'name-v0', got {dataset_id!r}") from None
    folder = get_dataset_path(dataset_id)
    if folder.exists():
        raise InvalidValueError(f"the dataset {dataset_id} exists already, in {folder}")
    with buffer.frozen():
        runs = list(_runs(store))
        found = (_episode(buffer.core_engine, episodes, action, *run) for run in runs)
        try:
            with needs_extra("minari"):
                options = {"jpeg_encoding": False} | options
                dataset = minari.create_dataset_from_buffers(dataset_id, [], **options)
            is_hdf5 = dataset.storage.FORMAT == "hdf5"
            shaped = {
                key: _fitted(store.record, path, space, is_hdf5)
                for key, path, space in [
                    ("observations", episodes.observation, dataset.observation_space),
                    ("actions", action, dataset.action_space),
                ]
            }
            dataset.storage.update_episodes(
                EpisodeBuffer(**fields | {key: fit(fields[key]) for key, fit in shaped.items()})
                for fields in _with_bar(found, len(runs), dataset_id, progress)
                if len(fields["rewards"])
            )
            if not dataset.storage.total_episodes:
                raise NotEnoughDataError("the buffer holds no whole transition")
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
    return minari.MinariDataset(dataset.storage)


def _with_bar(episodes: Any, total: int, name: str, progress: bool) -> Any:
    from tqdm import tqdm

    return tqdm(episodes, desc=name, total=total, unit="episode", disable=not progress)


def _fitted(record: Record, path: str, space: Any, is_hdf5: bool) -> Callable[[Nest], Nest]:
    """Checks a field against its space. The result puts its values in the space's containers."""
    part, wanted = record.part(path), Record(spec_of(space, path), path)
    if is_hdf5:
        _require_hdf5_names(wanted.spec)
    specs = part.flatten(wanted.spec)
    for leaf, stored, spec in zip(part.paths, part.specs, specs, strict=True):
        if stored.shape != spec.shape:
            raise ShapeError(f"field {leaf!r} has shape {stored.shape}, and its space {spec.shape}")
        if spec.is_discrete and not stored.is_discrete:
            raise DTypeError(f"field {leaf!r} is {stored.dtype}, and its space {spec.dtype}")
    return lambda values: wanted.pack(wanted.flatten(values))


def _require_hdf5_names(spec: Nest) -> None:
    """HDF5 reads a key as a path, so Minari would write a dataset that it cannot read."""
    for key, part in children(spec).items() if nest.is_nested(spec) else ():
        if key in ("", ".") or "/" in str(key) or "\0" in str(key):
            raise InvalidValueError(
                f"HDF5 cannot hold the key {key!r}: rename it, or pass data_format='arrow'"
            )
        _require_hdf5_names(part)


def _runs(store: Store) -> Iterator[tuple[int, int, int, bool]]:
    """Of each episode: its env, its stored positions, and whether its last row is a step."""
    for env in range(store.envs):
        first = int(store.oldest[env])
        while first < store.next[env]:
            episode = store.index.extent(np.array(env), np.array(first))
            if not episode.is_dropped:
                yield env, first, int(episode.stop), not episode.has_final_row
            first = int(episode.stop)


def _episode(
    engine: Engine,
    episodes: Episodes,
    action: str,
    env: int,
    first: int,
    stop: int,
    ends_in_step: bool,
) -> dict[str, Any]:
    """The arguments of Minari's EpisodeBuffer: n steps, and n + 1 observations."""

    def read(path: str, rows: Array) -> Nest:
        part = engine.store.record.part(path)
        leaves = read_rows(
            engine, [engine.store.record.indices[leaf] for leaf in part.paths], np.array(env), rows
        )
        # NumPy has no bfloat16.
        return part.pack([as_array(x.float() if x.dtype is torch.bfloat16 else x) for x in leaves])

    steps = rows = np.arange(first, stop)
    terminated = read(episodes.terminated, rows)
    observations = read(episodes.observation, rows)
    if not episodes.stores_next and not (ends_in_step and terminated[-1]):
        steps = rows[:-1]
    else:
        # If the observation after a termination never came, the one before it stands in.
        path = episodes.next_observation if episodes.stores_next else episodes.observation
        final = read(path, rows[-1:])
        observations = nest.map_structure(lambda *pair: np.concatenate(pair), observations, final)
    terminated = terminated[: len(steps)]
    truncated = read(episodes.truncated, steps) if episodes.truncated else np.zeros_like(terminated)
    truncated[-1:] |= ~terminated[-1:]
    return {
        "observations": observations,
        "actions": read(action, steps),
        "rewards": read(episodes.reward, steps),
        "terminations": terminated,
        "truncations": truncated,
    }
