"""Makes a dataset's folder or file so that it appears only once it is complete.

This is for output that other libraries write by path, and that may be a whole tree of files. To
write one file through a stream, use `alfbuf.formats.disk.replacing`.
"""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

from alfbuf.errors import InvalidValueError
from alfbuf.formats import disk
from alfbuf.system import files

_SCRATCH_SUFFIX = ".alfbuf-partial"


@contextlib.contextmanager
def drafting(target: Path, replaces: bool = False) -> Iterator[Path]:
    """Yields a path that does not exist yet. What the `with` block makes there becomes `target`.

    The path lies in a scratch folder beside `target`. The block may keep other files next to the
    path, and those are removed at the end.

    Args:
        replaces: whether `target` is an existing folder, which the new one is to replace.

    Raises:
        InvalidValueError: if `target` exists, and `replaces` is false.
    """
    if not replaces:
        require_new(target)
    scratch = target.with_name(target.name + _SCRATCH_SUFFIX)
    with disk.locked(scratch):
        try:
            for leftover in scratch.iterdir():  # An earlier call may have been killed.
                if leftover.is_dir():
                    shutil.rmtree(leftover)
            draft = scratch / "draft" / target.name
            draft.parent.mkdir()
            yield draft
            _sync_tree(draft)
            if replaces:
                target.rename(scratch / "replaced")
            require_new(target)
            draft.rename(target)
            files.sync_folder(target.resolve().parent)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def require_new(target: Path) -> None:
    """Raises an `InvalidValueError` if anything is at `target`, even a broken symbolic link."""
    if target.exists() or target.is_symlink():
        raise InvalidValueError(f"{target} exists already, and is never replaced")


def _sync_tree(root: Path) -> None:
    """Waits until `root`, and all that lies under it, is on the disk."""
    for path in [*root.rglob("*"), root]:
        if path.is_dir():
            files.sync_folder(path)
        else:
            disk.sync_file(path)
