"""The public importers."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from alfbuf.buffers.ring_buffer import PathLike
from alfbuf.datasets.importers import arrays as flat_arrays
from alfbuf.datasets.importers import diffusion_policy, hdf5
from alfbuf.datasets.importers.fields import COPY
from alfbuf.datasets.importers.source import Reader, opened
from alfbuf.datasets.importers.writer import write
from alfbuf.extras import needs_extra
from alfbuf.nest.structure import Nest
from alfbuf.replay.episodes import Episodes
from alfbuf.replay.replay_buffer import ReplayBuffer


def from_arrays(
    arrays: Nest,
    *,
    episodes: Episodes | str,
    episode_ends: Any = None,
    compress: str | None = None,
    progress: bool = False,
    **settings: Any,
) -> ReplayBuffer:
    """A `ReplayBuffer` with one env that holds the rows of `arrays`. Every episode is closed.

    Args:
        arrays: a nest with leaves ``[rows, ...]``: arrays, tensors, lists, or arrays on disk such
            as h5py's, which are read in pieces. A flag that it lacks is added, and is false.
        episodes: the layout that the rows are in: any but ``"same_step"``.
        episode_ends: for each episode, the number of rows up to its end, with any final row. A last
            step without a flag becomes truncated. By default the flags say where episodes end.
        compress: a codec of `CompressedSpec`, for the images. With ``"h264"``, `settings` may also
            have its `crf` and `block`.
        progress: show a progress bar.
        **settings: for `ReplayBuffer`. By default it grows; on a `device` other than the host
            it just fits. A `max_length` or `max_bytes` that is too small is refused. `data_spec`
            can choose other dtypes.
    """
    dataset = flat_arrays.read(arrays, episodes, episode_ends)
    return write(dataset, compress=compress, progress=progress, **settings)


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
    """A `ReplayBuffer` from a file of D4RL, d3rlpy or robomimic.

    Args:
        exclude: the paths of fields to leave out.
        max_episode_steps: D4RL: the env's time limit, for a file without ``timeouts``.
        split_on_terminals: D4RL: whether each row that ``terminals`` marks ends an episode, for a
            file that marks several in a row.
        terminals_are_truncations: D4RL: whether ``terminals`` marks only where a recording
            stopped, as in the kitchen files. No episode has then terminated.
        split: robomimic: the name of a mask, or ``"all"``.
        terminated: robomimic: a field, such as ``"dones"``, that is set on the last row of the
            episodes that terminated. By default all are truncated.

    The other arguments are as for `from_arrays`.
    """
    with opened(
        hdf5.read,
        Path(source).expanduser(),
        exclude=exclude,
        max_episode_steps=max_episode_steps,
        split_on_terminals=split_on_terminals,
        terminals_are_truncations=terminals_are_truncations,
        split=split,
        terminated=terminated,
    ) as dataset:
        return write(dataset, compress=compress, progress=progress, **settings)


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
    """A `ReplayBuffer` from a zarr folder or zip file in Diffusion Policy's layout.

    Args:
        allow_missing_chunks: read a chunk that is not stored as the array's fill value.

    The other arguments are as for `from_hdf5`.
    """
    with opened(
        diffusion_policy.read,
        Path(source).expanduser(),
        exclude=exclude,
        terminated=terminated,
        allow_missing_chunks=allow_missing_chunks,
    ) as dataset:
        return write(dataset, compress=compress, progress=progress, **settings)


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
    """A `ReplayBuffer` from the folder of a LeRobot dataset, v2.1 or v3.0.

    Frames are uint8 ``[height, width, channels]``, and the field ``task`` holds the task's text.
    A language column becomes text, with each row's messages as JSON. A depth video becomes float32
    metres, ``[height, width, 1]``.

    Args:
        compress: ``"copy"`` keeps the packets of videos and the bytes of images as they are. A
            codec of `CompressedSpec` encodes the frames again, and None stores their pixels.
        resize: the height and width that all frames get. With ``"copy"``, videos are then encoded
            again as h264.
        episodes: the indices of the only episodes to take. They come in the dataset's order.
        tolerance_s: the most seconds between a row's time and its frame's.

    The other arguments are as for `from_hdf5`.

    Raises:
        InvalidValueError: if a video's packets cannot be kept. The error says what to pass.
        FormatError: if the dataset is damaged.
    """
    with opened(
        lerobot_reader(),
        Path(source).expanduser(),
        exclude=exclude,
        terminated=terminated,
        tolerance_s=tolerance_s,
        resize=resize,
        episodes=episodes,
        keeps_bytes=compress == COPY and "data_spec" not in settings,
    ) as dataset:
        return write(dataset, compress=compress, progress=progress, **settings)


def from_rlds(
    source: PathLike,
    split: str | None = None,
    *,
    exclude: Sequence[str] = (),
    compress: str | None = COPY,
    progress: bool = True,
    **settings: Any,
) -> ReplayBuffer:
    """A `ReplayBuffer` from an RLDS dataset, such as one of Open X-Embodiment.

    It needs no TensorFlow. The layout is ``"next_step"``, and an episode's last step is its final
    row. The episode terminated if that step has ``is_terminal``, and is truncated otherwise. What a
    record says of its whole episode is repeated in each row.

    Args:
        source: the folder with ``features.json``, ``dataset_info.json`` and the TFRecord shards.
        split: such as ``"train"``. It is needed if the dataset has several.
        compress: ``"copy"`` keeps the bytes of JPEG and PNG images. A codec of `CompressedSpec`
            encodes them again, and None stores their pixels.

    The other arguments are as for `from_hdf5`.

    Raises:
        FormatError: if a shard is missing or damaged.
    """
    with opened(
        rlds_reader(),
        Path(source).expanduser(),
        split=split,
        exclude=exclude,
        keeps_bytes=compress == COPY and "data_spec" not in settings,
    ) as dataset:
        return write(dataset, compress=compress, progress=progress, **settings)


def lerobot_reader() -> Reader:
    with needs_extra("lerobot"):
        from alfbuf.datasets.importers import lerobot
    return lerobot.read


def rlds_reader() -> Reader:
    with needs_extra("rlds"):
        from alfbuf.datasets.importers import rlds
    return rlds.read
