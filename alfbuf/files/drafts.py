"""Making a dataset's folder or file so that it appears only once it is whole."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

from alfbuf.errors import InvalidValueError
from alfbuf.formats import disk
from alfbuf.system import files

_SUFFIX = ".alfbuf-partial"


@contextlib.contextmanager
def drafting(target: Path, replaces: bool = False) -> Iterator[Path]:
    """Gives a path that does not exist yet. What the block makes there becomes `target`.

    The block may keep other things beside it, which are removed.

    Args:
        replaces: whether a folder at `target` is removed first. Otherwise that is an error.
    """
    if not replaces:
        require_new(target)
    workshop = target.with_name(target.name + _SUFFIX)
    with disk.locked(workshop):
        try:
            for leftover in filter(Path.is_dir, workshop.iterdir()):  # of a call that was killed
                shutil.rmtree(leftover)
            draft = workshop / "draft" / target.name
            draft.parent.mkdir()
            yield draft
            _sync(draft)
            if replaces:
                target.rename(workshop / "replaced")
            require_new(target)
            draft.rename(target)
            files.sync_folder(target.resolve().parent)
        finally:
            shutil.rmtree(workshop, ignore_errors=True)


def require_new(target: Path) -> None:
    if target.exists() or target.is_symlink():
        raise InvalidValueError(f"{target} exists already, and is never replaced")


def _sync(draft: Path) -> None:
    for each in [*draft.rglob("*"), draft]:
        if each.is_dir():
            files.sync_folder(each)
        else:
            disk.sync_file(each)
