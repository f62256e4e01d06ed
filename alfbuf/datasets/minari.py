"""Minari datasets, in and out."""

import functools
import shutil
from collections.abc import Callable, Sequence
from typing import Any

import torch

from alfbuf import nest
from alfbuf.datasets.exporters.minari import EpisodeReader, episode_runs
from alfbuf.datasets.importers.minari import INFOS, holds_exactly, source_of, spec_of
from alfbuf.datasets.importers.source import nested
from alfbuf.datasets.importers.writer import write
from alfbuf.errors import DTypeError, InvalidValueError, NotEnoughDataError, ShapeError
from alfbuf.extras import needs_extra
from alfbuf.nest.fields import has_field
from alfbuf.nest.structure import Nest, children
from alfbuf.replay.episodes import needs_episodes
from alfbuf.replay.replay_buffer import ReplayBuffer
from alfbuf.store.record import Record
from alfbuf.system.memory import Array


def from_minari(
    dataset: Any,
    *,
    exclude: Sequence[str] = (),
    reward_dtype: torch.dtype | str | None = None,
    progress: bool = True,
    **options: Any,
) -> ReplayBuffer:
    """A `ReplayBuffer` with one env that holds a dataset's episodes, in the layout "next_step".

    Its fields are those of `alfbuf.envs.step_spec`, and ``infos`` if the dataset has any. An info
    lies in the row of the observation that it came with.

    Args:
        dataset: a ``MinariDataset``, or the id of one that is on this machine.
        exclude: ``["infos"]``, or the paths of some of its fields, to leave out.
        reward_dtype: by default float32, or float64 if float32 would round a reward.
        progress: show a progress bar.
        **options: for `ReplayBuffer`, such as `transforms`. Its size is as for `from_arrays`.
            `data_spec` can choose other dtypes, and leave out ``infos``.
    """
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
    if "data_spec" in options:
        if reward_dtype is not None:
            raise InvalidValueError("pass reward_dtype or data_spec, which has one too, not both")
        if not has_field(options["data_spec"], INFOS):
            exclude = [INFOS]
    watch = functools.partial(_with_bar, total=len(dataset), name=dataset.id, progress=progress)
    return write(source_of(dataset, exclude, reward_dtype, watch), progress=False, **options)


def to_minari(
    buffer: ReplayBuffer,
    dataset_id: str,
    *,
    episodes: Any = None,
    action: str = "action",
    exclude: Sequence[str] = (),
    progress: bool = True,
    **options: Any,
) -> Any:
    """Writes a buffer's episodes, env by env, as a new local dataset, and returns that.

    Every stored transition is written. An episode that is open, or was closed without a flag,
    ends as truncated. Fields that Minari has no place for go into the episodes' infos. Others wait
    while it runs. If it fails, no dataset is left.

    Args:
        buffer: one with `episodes`, in any layout. Transforms are not applied.
        dataset_id: such as ``"cartpole/random-v0"``.
        episodes: the only ones to write, such as ``buffer.list_episodes().select(mask)``.
        action: the path of that field.
        exclude: the paths of fields to leave out of the infos. In "transitions", naming the next
            observation has each taken from the row after it, even if the stored one differs.
        progress: show a progress bar.
        **options: for ``minari.create_dataset_from_buffers``. It needs `env`, or both
            `observation_space` and `action_space`. `jpeg_encoding` is off unless you set it.
    """
    with needs_extra("minari"):
        import minari
        from minari.data_collector import EpisodeBuffer
        from minari.dataset.minari_dataset import parse_dataset_id
        from minari.storage import get_dataset_path
    layout = getattr(buffer, "episodes", None)
    if layout is None:
        raise needs_episodes("to_minari")
    store = buffer.internals.store
    try:
        parse_dataset_id(dataset_id)
    except (TypeError, ValueError):  # the first is Minari's answer to a missing version
        raise InvalidValueError(
            "expected an id such as 'name-v0' or 'namespace/name-v0', with no spaces and a "
            f"namespace of two or more characters, got {dataset_id!r}"
        ) from None
    has_spaces = all(options.get(key) is not None for key in ("observation_space", "action_space"))
    if options.get("env") is None and not has_spaces:
        raise InvalidValueError(
            "Minari needs the spaces: pass env=, or both observation_space= and action_space="
        )
    folder = get_dataset_path(dataset_id)
    if folder.exists():
        raise InvalidValueError(f"the dataset {dataset_id} exists already, in {folder}")
    reader = EpisodeReader(buffer.internals.engine, layout, action, exclude)
    with buffer.frozen():
        runs = list(episode_runs(store, episodes))
        try:
            with needs_extra("minari"):
                options = {"jpeg_encoding": False} | options
                dataset = minari.create_dataset_from_buffers(dataset_id, [], **options)
            is_hdf5 = dataset.storage.FORMAT == "hdf5"
            shaped = {
                key: _fitted(store.record, path, space, is_hdf5)
                for key, path, space in [
                    ("observations", layout.observation, dataset.observation_space),
                    ("actions", action, dataset.action_space),
                ]
            }
            shaped["infos"] = _as_minari_infos
            if is_hdf5:
                _require_hdf5_names(nested(reader.info_paths))
            found = (reader.read(run) for run in runs)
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
    part = record.part(path)
    wanted = Record(spec_of(space, path), path)
    if is_hdf5:
        _require_hdf5_names(wanted.spec)
    specs = part.flatten(wanted.spec)
    for leaf, stored, spec in zip(part.paths, part.specs, specs, strict=True):
        if stored.shape != spec.shape:
            raise ShapeError(f"field {leaf!r} has shape {stored.shape}, and its space {spec.shape}")
        if spec.is_discrete and not stored.is_discrete:
            raise DTypeError(f"field {leaf!r} is {stored.dtype}, and its space {spec.dtype}")

    def fit(values: Nest) -> Nest:
        leaves = wanted.flatten(values)
        for leaf, array, spec in zip(wanted.paths, leaves, wanted.specs, strict=True):
            # HDF5 keeps a field's own dtype, and the other formats take that of its space.
            if not is_hdf5 and not holds_exactly(spec.dtype, array):
                raise DTypeError(
                    f"field {leaf!r} has values that its space's {spec.dtype} would change: "
                    f"give the space the dtype {array.dtype}, or pass data_format='hdf5'"
                )
        return wanted.pack(leaves)

    return fit


def _as_minari_infos(columns: dict[str, Array]) -> Nest:
    """Minari reads single values back from arrow and parquet only if it was given them as lists."""
    infos = {key: list(values) if values.ndim == 1 else values for key, values in columns.items()}
    return nested(infos) or None


def _require_hdf5_names(spec: Nest) -> None:
    """HDF5 reads a key as a path, so Minari would write a dataset that it cannot read."""
    for key, part in children(spec).items() if nest.is_nested(spec) else ():
        if key in ("", ".") or "/" in str(key) or "\0" in str(key):
            raise InvalidValueError(
                f"HDF5 cannot hold the key {key!r}: rename it, or pass data_format='arrow'"
            )
        _require_hdf5_names(part)
