"""The public exporters."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from alfbuf.buffers.ring_buffer import PathLike
from alfbuf.errors import InvalidValueError
from alfbuf.extras import needs_extra
from alfbuf.files.drafts import drafting
from alfbuf.files.loading import load_rows
from alfbuf.files.saved import SavedFolder
from alfbuf.formats.disk import user_path
from alfbuf.replay.listing import EpisodeList
from alfbuf.replay.replay_buffer import ReplayBuffer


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
    """Writes a buffer's episodes as a LeRobot dataset, v3.0, and returns its folder.

    Each step becomes a frame, and each field a feature. Video keeps its packets, and JPEG and PNG
    their bytes. LeRobot has no final observation, so final rows are left out. Others who use the
    buffer wait while this runs.

    Args:
        buffer: one with `episodes`, in any layout. Transforms are not applied.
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

    Raises:
        InvalidValueError: if `path` exists, `fps` or `task` is needed, or LeRobot has no place
            for a field. Nothing is written then.
    """
    with needs_extra("lerobot"):
        from alfbuf.datasets.exporters import lerobot
    target = user_path(path)
    export = lerobot.Export(buffer, fps, exclude, task, task_field, compress, **settings)
    with drafting(target) as draft:
        export.write_dataset(draft, episodes, progress)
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
    The arguments are as for `to_lerobot`.
    """
    with needs_extra("lerobot"):
        from alfbuf.datasets.exporters import lerobot
    home = user_path(folder)
    if not home.is_dir():
        raise InvalidValueError(f"expected the folder of a buffer, and {home} is no folder")
    export = lerobot.Export(load_rows(home), fps, exclude, task, task_field)
    edits = SavedFolder(home).count_of_edits()
    replaces = lerobot.is_our_meta(home)
    with drafting(home / "meta", replaces) as draft:
        if replaces:  # it may have files of the user's, too
            shutil.copytree(home / "meta", draft)
        export.write_meta_alone(draft, edits, progress)
