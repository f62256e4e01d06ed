"""The public functions that read a dataset into a new `ReplayBuffer`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from alfbuf.datasets.importers import arrays as flat_arrays
from alfbuf.datasets.importers import diffusion_policy, hdf5
from alfbuf.datasets.importers.field_specs import COPY
from alfbuf.datasets.importers.minari import as_dataset, source_of_dataset
from alfbuf.datasets.importers.source import FormatReader, open_source
from alfbuf.datasets.importers.writer import write_buffer
from alfbuf.datasets.minari_format import INFOS
from alfbuf.errors import InvalidValueError
from alfbuf.extras import needs_extra
from alfbuf.nest.fields import has_field
from alfbuf.nest.structure import Nest
from alfbuf.replay.episodes import Episodes
from alfbuf.replay.replay_buffer import ReplayBuffer
from alfbuf.typing import PathLike, TensorLike

if TYPE_CHECKING:
    import minari


def from_arrays(
    arrays: Nest,
    *,
    episodes: Episodes | str,
    episode_ends: TensorLike | None = None,
    compress: str | None = None,
    progress: bool = False,
    **settings: Any,
) -> ReplayBuffer:
    """Makes a buffer of flat arrays that hold some episodes end to end.

    Args:
        arrays: a nest with leaves ``[rows, ...]``: arrays, tensors, lists, or arrays on disk such
            as h5py's, which are read in pieces. A flag that it lacks is added, and is false.
        episodes: the layout that the rows are in: any but ``"same_step"``.
        episode_ends: for each episode, the number of rows up to its end, with any final row. A last
            step without a flag becomes truncated. By default the flags say where episodes end.
        compress: a codec of `CompressedSpec`, for the images. With ``"h264"``, `settings` may also
            have its `crf` and `block`.
        progress: show a progress bar.
        **settings: for `ReplayBuffer`. By default the buffer grows, or on a `device` other than the
            host it just fits. `data_spec` can choose other dtypes.

    Returns:
        A `ReplayBuffer` with one env, in which every episode is closed.

    Raises:
        ShapeError: if the arrays differ in their lengths.
        InvalidValueError: if nothing says where episodes end, the flags contradict `episode_ends`,
            or a `max_length` or `max_bytes` is too small for the rows.
    """
    dataset = flat_arrays.read(arrays, episodes, episode_ends)
    return write_buffer(dataset, compress=compress, progress=progress, **settings)


def from_hdf5(
    source: PathLike,
    *,
    exclude: Sequence[str] = (),
    max_episode_steps: int | None = None,
    split_on_terminals: bool | None = None,
    terminals_are_truncations: bool | None = None,
    split: str | None = None,
    terminated: str | None = None,
    compress: str | None = None,
    progress: bool = True,
    **settings: Any,
) -> ReplayBuffer:
    """Makes a buffer of an HDF5 file of D4RL, d3rlpy or robomimic.

    Args:
        source: the file. Its contents tell which of those formats it has.
        exclude: the paths of fields to leave out.
        max_episode_steps: for D4RL, the env's time limit, if the file has no ``timeouts``.
        split_on_terminals: for D4RL, whether each row that ``terminals`` marks ends an episode. It
            is needed for a file that marks several in a row.
        terminals_are_truncations: for D4RL, whether ``terminals`` marks only where a recording
            stopped, as in the kitchen files. No episode has then terminated.
        split: for robomimic, the name of a mask, or ``"all"``.
        terminated: for robomimic, a field, such as ``"dones"``, that is set on the last row of the
            episodes that terminated. By default all are truncated.
        compress: a codec of `CompressedSpec`, for the images.
        progress: show a progress bar.
        **settings: for `ReplayBuffer` and the codec, as `from_arrays` takes them.

    Returns:
        A `ReplayBuffer` with one env. Its layout is the one that fits the file's arrays.

    Raises:
        FormatError: if the file is damaged, has another format, or points to other files.
        InvalidValueError: if the file needs an argument that was not given, or its format does not
            take one that was. The error says which.
    """
    with open_source(
        hdf5.read,
        Path(source).expanduser(),
        exclude=exclude,
        max_episode_steps=max_episode_steps,
        split_on_terminals=split_on_terminals,
        terminals_are_truncations=terminals_are_truncations,
        split=split,
        terminated=terminated,
    ) as dataset:
        return write_buffer(dataset, compress=compress, progress=progress, **settings)


def from_zarr(
    source: PathLike,
    *,
    exclude: Sequence[str] = (),
    terminated: str | None = None,
    allow_missing_chunks: bool = False,
    compress: str | None = None,
    progress: bool = True,
    **settings: Any,
) -> ReplayBuffer:
    """Makes a buffer of a zarr store in Diffusion Policy's layout.

    Every array in the store's group ``data`` but ``action`` and ``reward`` becomes a field of the
    observation.

    Args:
        source: the store's folder or zip file.
        exclude: the paths of fields to leave out.
        terminated: a field that is set on the last row of the episodes that terminated. By default
            all are truncated.
        allow_missing_chunks: read a chunk that is not stored as the array's fill value.
        compress: a codec of `CompressedSpec`, for the images.
        progress: show a progress bar.
        **settings: for `ReplayBuffer` and the codec, as `from_arrays` takes them.

    Returns:
        A `ReplayBuffer` with one env, in the layout ``"no_final"``.

    Raises:
        FormatError: if the store is damaged, has another layout, or needs a codec that is not known
            to be safe to run.
        InvalidValueError: if a chunk is missing, or an array that is not excluded has no numbers.
    """
    with open_source(
        diffusion_policy.read,
        Path(source).expanduser(),
        exclude=exclude,
        terminated=terminated,
        allow_missing_chunks=allow_missing_chunks,
    ) as dataset:
        return write_buffer(dataset, compress=compress, progress=progress, **settings)


def from_lerobot(
    source: PathLike,
    compress: str | None = COPY,
    resize: tuple[int, int] | None = None,
    episodes: Sequence[int] | None = None,
    *,
    exclude: Sequence[str] = (),
    terminated: str | None = None,
    tolerance_s: float = 1e-4,
    progress: bool = True,
    **settings: Any,
) -> ReplayBuffer:
    """Makes a buffer of a LeRobot dataset, v2.1 or v3.0.

    Frames are uint8 ``[height, width, channels]``, and the field ``task`` holds the task's text.
    A language column becomes text, with each row's messages as JSON. A depth video becomes float32
    metres, ``[height, width, 1]``.

    Args:
        source: the dataset's folder.
        compress: ``"copy"`` keeps the packets of videos and the bytes of images as they are. A
            codec of `CompressedSpec` encodes the frames again, and None stores their pixels.
        resize: the height and width that all frames get. With ``"copy"``, videos are then encoded
            again as h264.
        episodes: the indices of the only episodes to take. They come in the dataset's order.
        exclude: the paths of fields to leave out.
        terminated: a field that is set on the last row of the episodes that terminated. By default
            it is the one that `to_lerobot` wrote for that, and without one all are truncated.
            The column that `to_lerobot` wrote becomes only the flag. Any other also stays a field.
        tolerance_s: the most seconds between a row's time and its frame's.
        progress: show a progress bar.
        **settings: for `ReplayBuffer` and the codec, as `from_arrays` takes them.

    Returns:
        A `ReplayBuffer` with one env, in the layout ``"no_final"``.

    Raises:
        InvalidValueError: if a video's packets cannot be kept. The error says what to pass.
        FormatError: if the dataset is damaged.
    """
    with open_source(
        import_lerobot_reader(),
        Path(source).expanduser(),
        exclude=exclude,
        terminated=terminated,
        tolerance_s=tolerance_s,
        resize=resize,
        episodes=episodes,
        keeps_bytes=_keeps_bytes(compress, settings),
    ) as dataset:
        return write_buffer(dataset, compress=compress, progress=progress, **settings)


def from_rlds(
    source: PathLike,
    split: str | None = None,
    *,
    exclude: Sequence[str] = (),
    compress: str | None = COPY,
    progress: bool = True,
    **settings: Any,
) -> ReplayBuffer:
    """Makes a buffer of an RLDS dataset, such as one of Open X-Embodiment.

    It needs no TensorFlow. An episode's last step becomes its final row. The episode terminated if
    that step has ``is_terminal``, and is truncated otherwise. What a record says of its whole
    episode is repeated in each row.

    Args:
        source: the folder with ``features.json``, ``dataset_info.json`` and the TFRecord shards.
        split: such as ``"train"``. It is needed if the dataset has several.
        exclude: the paths of fields to leave out.
        compress: ``"copy"`` keeps the bytes of JPEG and PNG images. A codec of `CompressedSpec`
            encodes them again, and None stores their pixels.
        progress: show a progress bar.
        **settings: for `ReplayBuffer` and the codec, as `from_arrays` takes them.

    Returns:
        A `ReplayBuffer` with one env, in the layout ``"next_step"``.

    Raises:
        FormatError: if a shard is missing or damaged.
        InvalidValueError: if `split` is needed, or a feature that is not excluded cannot be read.
    """
    with open_source(
        import_rlds_reader(),
        Path(source).expanduser(),
        split=split,
        exclude=exclude,
        keeps_bytes=_keeps_bytes(compress, settings),
    ) as dataset:
        return write_buffer(dataset, compress=compress, progress=progress, **settings)


def from_minari(
    dataset: "minari.MinariDataset | str",
    *,
    exclude: Sequence[str] = (),
    reward_dtype: torch.dtype | str | None = None,
    progress: bool = True,
    **options: Any,
) -> ReplayBuffer:
    """Makes a buffer of a Minari dataset.

    Its fields are those of `alfbuf.envs.step_spec`, and ``infos`` if the dataset has any. An info
    lies in the row of the observation that it came with.

    Args:
        dataset: a ``MinariDataset``, or the id of one that is on this machine.
        exclude: ``["infos"]``, or the paths of some of its fields, to leave out.
        reward_dtype: by default float32, or float64 if float32 would round a reward.
        progress: show a progress bar.
        **options: for `ReplayBuffer`, such as `transforms`. Its size is as for `from_arrays`.
            `data_spec` can choose other dtypes, and leave out ``infos``.

    Returns:
        A `ReplayBuffer` with one env, in the layout ``"next_step"``.

    Raises:
        FileNotFoundError: if no dataset on this machine has the id. Nothing is downloaded.
        FormatError: if the dataset is damaged, or its episodes differ in their infos.
        InvalidValueError: if a space has no fixed shape, or an info cannot become a field.
    """
    dataset = as_dataset(dataset)
    if "data_spec" in options:
        if reward_dtype is not None:
            raise InvalidValueError("pass reward_dtype or data_spec, which has one too, not both")
        if not has_field(options["data_spec"], INFOS):
            exclude = [INFOS]
    source = source_of_dataset(dataset, exclude, reward_dtype, progress)
    return write_buffer(source, progress=False, **options)  # the source counts episodes itself


def import_lerobot_reader() -> FormatReader:
    """Returns the reader of LeRobot's datasets, whose module needs optional libraries."""
    with needs_extra("lerobot"):
        from alfbuf.datasets.importers import lerobot
    return lerobot.read


def import_rlds_reader() -> FormatReader:
    """Returns the reader of RLDS datasets, whose module needs optional libraries."""
    with needs_extra("rlds"):
        from alfbuf.datasets.importers import rlds
    return rlds.read


def _keeps_bytes(compress: str | None, settings: Mapping[str, object]) -> bool:
    """Returns whether pictures stay encoded. A caller's `data_spec` says how they are stored."""
    return compress == COPY and "data_spec" not in settings
