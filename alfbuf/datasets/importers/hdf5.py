"""Opening an HDF5 file, and telling which project wrote it."""

import contextlib
from pathlib import Path
from typing import Any

from alfbuf.datasets.importers import d3rlpy, d4rl, facts, robomimic
from alfbuf.datasets.importers.source import Reader, Source, choose
from alfbuf.errors import FormatError
from alfbuf.extras import needs_extra


def read(path: Path, stack: contextlib.ExitStack, **choices: Any) -> Source:
    file = stack.enter_context(open_file(path))
    source = choose(_reader_for(file), file, **choices)
    attributes = facts.attributes_of(file) | source.facts.get("attributes", {})
    return source.with_facts(attributes=attributes)


def open_file(path: Path) -> Any:
    """An ``h5py.File`` that is known to take nothing from any other file."""
    with needs_extra("hdf5"):
        import h5py

    def leads_outside(name: str, link: Any) -> str | None:
        if isinstance(link, h5py.SoftLink):  # whose target is visited under its own name
            return None
        if isinstance(link, h5py.ExternalLink):
            return name
        node = file[name]
        is_outside = isinstance(node, h5py.Dataset) and (node.is_virtual or node.external)
        return name if is_outside else None

    with contextlib.ExitStack() as stack:
        file = stack.enter_context(h5py.File(path, "r"))
        if name := file.visititems_links(leads_outside):
            raise FormatError(f"{path}: {name!r} points to another file, which is not followed")
        stack.pop_all()
    return file


def _reader_for(file: Any) -> Reader:
    if "columns" in file and "num_episodes" in file:
        return d3rlpy.read_episodes
    if "observations" in file:
        is_d3rlpy = "discrete_action" in file or "episode_terminals" in file
        return d3rlpy.read_flat if is_d3rlpy else d4rl.read
    if "data" in file and hasattr(file["data"], "keys"):
        return robomimic.read
    raise FormatError(
        f"{file.filename} is not in the layout of D4RL, d3rlpy or robomimic: it holds "
        f"{[*file]!r:.200}. alfbuf.data.from_arrays takes any arrays, h5py's too"
    )
