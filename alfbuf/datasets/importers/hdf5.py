"""Opening an HDF5 file, and telling which project wrote it."""

import contextlib
from pathlib import Path
from typing import TYPE_CHECKING

from alfbuf.datasets.importers import d3rlpy, d4rl, robomimic
from alfbuf.datasets.importers.named_arrays import read_attributes
from alfbuf.datasets.importers.source import FormatReader, Source, call_reader
from alfbuf.errors import FormatError
from alfbuf.extras import needs_extra

if TYPE_CHECKING:
    import h5py


def read(path: Path, stack: contextlib.ExitStack, **options: object) -> Source:
    """Opens a file of D4RL, d3rlpy or robomimic, and hands it to the reader for its format."""
    file = stack.enter_context(open_file(path))
    source = call_reader(_reader_for(file), file, **options)
    attributes = read_attributes(file) | source.metadata.get("attributes", {})
    return source.with_metadata(attributes=attributes)


def open_file(path: Path) -> "h5py.File":
    """Opens an HDF5 file for reading.

    Raises:
        FormatError: if it takes anything from another file, which could be any on this machine.
    """
    with needs_extra("hdf5"):
        import h5py

    def name_if_outside(name: str, link: object) -> str | None:
        if isinstance(link, h5py.SoftLink):  # whose target is visited under its own name
            return None
        if isinstance(link, h5py.ExternalLink):
            return name
        node = file[name]
        is_outside = isinstance(node, h5py.Dataset) and (node.is_virtual or node.external)
        return name if is_outside else None

    with contextlib.ExitStack() as close_on_error:
        file = close_on_error.enter_context(h5py.File(path, "r"))
        outside = file.visititems_links(name_if_outside)  # stops at the first name
        if outside:
            raise FormatError(f"{path}: {outside!r} points to another file, which is not followed")
        close_on_error.pop_all()
    return file


def _reader_for(file: "h5py.File") -> FormatReader:
    """Returns the reader for the file's format. It takes the open file, and not a path."""
    if "columns" in file and "num_episodes" in file:
        return d3rlpy.read_episodes
    if "observations" in file:
        is_d3rlpy = "discrete_action" in file or "episode_terminals" in file
        return d3rlpy.read_flat if is_d3rlpy else d4rl.read
    if "data" in file and hasattr(file["data"], "keys"):
        return robomimic.read
    raise FormatError(
        f"{file.filename} is not in the layout of D4RL, d3rlpy or robomimic: it holds "
        f"{list(file)!r:.200}. alfbuf.data.from_arrays takes any arrays, h5py's too"
    )
