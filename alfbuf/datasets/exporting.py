"""The public functions that write a buffer's episodes as another project's dataset."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from alfbuf.datasets.exporters.episodes import EpisodeChoice
from alfbuf.datasets.exporters.minari import write_minari_dataset
from alfbuf.errors import InvalidValueError
from alfbuf.extras import needs_extra
from alfbuf.files.drafts import drafting
from alfbuf.files.loading import load_rows
from alfbuf.files.saved import SavedFolder
from alfbuf.formats.disk import user_path
from alfbuf.replay.listing import EpisodeList
from alfbuf.replay.replay_buffer import ReplayBuffer
from alfbuf.typing import PathLike

if TYPE_CHECKING:
    import minari


def to_lerobot(
    buffer: ReplayBuffer,
    path: PathLike,
    fps: float | None = None,
    *,
    episodes: EpisodeList | None = None,
    exclude: Sequence[str] = (),
    task: str | None = None,
    task_field: str | None = None,
    compress: str | None = None,
    progress: bool = True,
    **settings: int,
) -> Path:
    """Writes a buffer's episodes as a LeRobot dataset, v3.0.

    Each step becomes a frame, and each field a feature. Video keeps its packets, and JPEG and PNG
    their bytes. LeRobot has no final observation, so final rows are left out. Others who use the
    buffer wait while this runs. If it fails, nothing is written.

    Args:
        buffer: a `ReplayBuffer` with `episodes`, in any layout. Transforms are not applied.
        path: a new folder, which appears only once it is whole.
        fps: the steps in a second; by default ``buffer.metadata["fps"]``.
        episodes: the only ones to write, such as ``buffer.list_episodes().select(mask)``.
        exclude: the paths of fields to leave out.
        task: the task of all steps, for a buffer that has no field for it.
        task_field: the path of the text field that has each step's task; by default ``task``.
        compress: ``"h264"`` makes a video of every camera. By default, one that is not a video
            yet becomes single images, so that nothing is lost.
        progress: show a progress bar.
        **settings: h264's `crf` and `block`, for the frames that have to be encoded.

    Returns:
        The dataset's folder.

    Raises:
        InvalidValueError: if `path` exists, `fps` or `task` is needed, or LeRobot has no place
            for a field.
        NotEnoughDataError: if there is no episode with a step.
    """
    with needs_extra("lerobot"):
        from alfbuf.datasets.exporters import lerobot
    target = user_path(path)
    exporter = lerobot.Exporter(buffer, fps, exclude, task, task_field, compress, **settings)
    with drafting(target) as draft:
        exporter.write_dataset(draft, episodes, progress)
    return target


def add_lerobot_meta(
    folder: PathLike,
    fps: float | None = None,
    *,
    exclude: Sequence[str] = (),
    task: str | None = None,
    task_field: str | None = None,
    progress: bool = True,
) -> None:
    """Lets LeRobot read a buffer's folder where it lies, through ``alfbuf.data.lerobot_plugin``.

    It writes only into the folder ``meta`` in there: the episodes, statistics and frame rate as
    they are now. Call it again after any of those has changed.

    Args:
        folder: the `path` of a buffer with `episodes`.
        fps: the steps in a second; by default the buffer's ``metadata["fps"]``.
        exclude: the paths of fields that LeRobot is not to see.
        task: the task of all steps, for a buffer that has no field for it.
        task_field: the path of the text field that has each step's task; by default ``task``.
        progress: show a progress bar.

    Raises:
        InvalidValueError: if `folder` is no folder or has a ``meta`` that this function did not
            write, if `fps` or `task` is needed, or if LeRobot has no place for a field.
        NotEnoughDataError: if there is no episode with a step.
    """
    with needs_extra("lerobot"):
        from alfbuf.datasets.exporters import lerobot
    root = user_path(folder)
    if not root.is_dir():
        raise InvalidValueError(f"expected the folder of a buffer, and {root} is no folder")
    exporter = lerobot.Exporter(load_rows(root), fps, exclude, task, task_field)
    edits = SavedFolder(root).change_count()
    replaces = lerobot.has_our_meta(root)
    with drafting(root / "meta", replaces) as draft:
        if replaces:  # it may have files of the user's, too
            shutil.copytree(root / "meta", draft)
        exporter.write_meta_only(draft, edits, progress)


def to_minari(
    buffer: ReplayBuffer,
    dataset_id: str,
    *,
    episodes: EpisodeChoice | None = None,
    action: str = "action",
    exclude: Sequence[str] = (),
    progress: bool = True,
    **options: Any,
) -> "minari.MinariDataset":
    """Writes a buffer's episodes, env by env, as a new local Minari dataset.

    Every stored transition is written. An episode that is open, or was closed without a flag,
    ends as truncated. Fields that Minari has no place for go into the episodes' infos. Others who
    use the buffer wait while this runs. If it fails, no dataset is left.

    Args:
        buffer: a `ReplayBuffer` with `episodes`, in any layout. Transforms are not applied.
        dataset_id: such as ``"cartpole/random-v0"``.
        episodes: the only ones to write, such as ``buffer.list_episodes().select(mask)``.
        action: the path of the field that holds the action.
        exclude: the paths of fields to leave out of the infos. In the layout "transitions", you can
            name the next observation here. Each step's is then taken from the row after it, even if
            the stored one differs.
        progress: show a progress bar.
        **options: for ``minari.create_dataset_from_buffers``. It needs `env`, or both
            `observation_space` and `action_space`. `jpeg_encoding` is off unless you set it.

    Returns:
        The new ``MinariDataset``.

    Raises:
        InvalidValueError: if the id is not valid or is taken, the spaces are missing, or a field
            does not fit its space or has no place in the infos.
        NotEnoughDataError: if the buffer holds no whole transition.
    """
    return write_minari_dataset(buffer, dataset_id, episodes, action, exclude, progress, options)
