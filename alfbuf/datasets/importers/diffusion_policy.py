"""Diffusion Policy's zarr stores: flat arrays in ``data``, and ``meta/episode_ends``."""

import contextlib
import itertools
import json
import math
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from alfbuf.datasets.importers import facts
from alfbuf.datasets.importers.source import (
    Columns,
    Scalars,
    Source,
    Unreadable,
    checked_ends,
    count_rows,
    from_steps,
    require_readable,
    terminations,
    without,
)
from alfbuf.errors import FormatError, InvalidValueError
from alfbuf.extras import needs_extra

_ENDS = "meta/episode_ends"
_MAX_CHUNKS = 10**7
_ARRAY, _NODE = ".zarray", "zarr.json"  # the metadata of zarr's formats 2 and 3
_ATTRIBUTES = ".zattrs"  # in format 2

# A store names its own codecs, and numcodecs has one that unpickles. So only these are run.
_CODECS = {
    *("blosc", "bz2", "gzip", "lz4", "lzma", "zlib", "zstd"),
    *("astype", "bitround", "delta", "fixedscaleoffset", "packbits", "quantize", "shuffle"),
    *("adler32", "crc32", "crc32c", "fletcher32", "bytes", "sharding_indexed", "transpose"),
}
_IMAGE_CODECS = {f"imagecodecs_{name}" for name in ("jpeg", "jpeg2k", "jpegxl", "png")}


def read(
    path: Path,
    stack: contextlib.ExitStack,
    *,
    exclude: Sequence[str] = (),
    terminated: str | None = None,
    allow_missing_chunks: bool = False,
) -> Source:
    with needs_extra("zarr"):
        import zarr

    root: Any = path
    if path.is_dir():
        store: Any = zarr.storage.LocalStore(path, read_only=True)
    else:
        root = zipfile.Path(stack.enter_context(zipfile.ZipFile(path)))
        store = zarr.storage.ZipStore(path, mode="r")
    prefix, found = _dataset_in(root, path)
    left_out: dict[str, str] = {}

    def array(key: str) -> Any:
        codecs = _checked_codecs(found[key], f"{path}: {key!r}")
        place = prefix + key
        zarr_format = found[key]["zarr_format"]
        opened = zarr.open_array(store, path=place, mode="r", zarr_format=zarr_format)
        stack.callback(store.close)  # only now: closing a zip store that was never read raises
        is_blosc = codecs[-1:] == ["blosc"] and not opened.shards
        for chunk in (root / place / name for name in _chunk_names(opened)):
            if chunk.exists():
                if is_blosc and path.is_dir():  # a zip has checksums
                    _require_whole_blosc(chunk)
            elif not allow_missing_chunks:
                raise InvalidValueError(
                    f"the chunk {str(chunk)!r} is missing. Either a copy was cut short, or zarr "
                    "left out a chunk of only the fill value: if so, pass allow_missing_chunks=True"
                )
        return opened

    keys: Columns = {}
    for key, metadata in found.items():
        name = key.removeprefix("data/").replace("/", ".")
        if not key.startswith("data/"):
            left_out[key] = "not one for each row"
        else:
            field = name if name in ("action", "reward") else f"observation.{name}"
            keys[field] = key if _holds_numbers(metadata) else Unreadable("does not hold numbers")
    del left_out[_ENDS]
    kept = require_readable(without(keys, exclude, left_out))
    columns = {name: array(key) for name, key in keys.items() if name in kept or name == terminated}
    if "reward" in columns:
        columns["reward"] = Scalars(columns["reward"])
    ends = checked_ends(array(_ENDS)[...], count_rows(columns, str(path)), f"{path}: {_ENDS}")
    is_terminated = terminations(columns, terminated, ends)
    columns = {k: columns[k] for k in kept}
    source = from_steps("Diffusion Policy", columns, ends, is_terminated, left_out)
    groups = (root / f"{prefix}{name}" for name in ("", "data/", "meta/"))
    attributes = {key: value for group in groups for key, value in _attributes(group).items()}
    return source.with_facts(attributes=attributes)


def _attributes(group: Any) -> dict[str, Any]:
    found = None
    if (group / _NODE).exists():
        found = facts.at(facts.parsed((group / _NODE).read_bytes()), "attributes")
    elif (group / _ATTRIBUTES).exists():
        found = facts.parsed((group / _ATTRIBUTES).read_bytes())
    return found if isinstance(found, dict) else {}


def _dataset_in(root: Any, path: Path) -> tuple[str, dict[str, Any]]:
    """The folders round the dataset, as zipping one leaves them, and its arrays without those."""
    found = dict(_arrays_in(root))
    prefixes = [key.removesuffix(_ENDS) for key in found if f"/{key}".endswith(f"/{_ENDS}")]
    if not prefixes:
        raise FormatError(f"{path} is not in Diffusion Policy's layout: it has no {_ENDS}")
    if len(prefixes) > 1 and "" not in prefixes:
        raise FormatError(f"{path} holds several datasets, {prefixes!r:.200}: name one's folder")
    prefix = min(prefixes)
    return prefix, {k.removeprefix(prefix): v for k, v in found.items() if k.startswith(prefix)}


def _arrays_in(folder: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each array's key and metadata, read here so that they can be checked before zarr acts."""
    for name, zarr_format in ((_ARRAY, 2), (_NODE, 3)):
        if (folder / name).exists():
            metadata = json.loads((folder / name).read_bytes())
            if metadata.get("node_type") != "group" or zarr_format == 2:
                yield prefix.removesuffix("/"), metadata | {"zarr_format": zarr_format}
                return
    for child in sorted(folder.iterdir(), key=lambda child: child.name):
        if child.is_dir():
            yield from _arrays_in(child, f"{prefix}{child.name}/")


def _holds_numbers(metadata: dict[str, Any]) -> bool:
    if metadata["zarr_format"] == 2:
        return isinstance(metadata["dtype"], str) and metadata["dtype"][1] in "biufc"
    return str(metadata["data_type"]).startswith(("bool", "int", "uint", "float", "complex"))


def _checked_codecs(metadata: dict[str, Any], origin: str) -> list[str]:
    """The names of an array's codecs, in the order in which they encode."""
    if metadata["zarr_format"] == 2:
        used = [*(metadata.get("filters") or ()), metadata.get("compressor")]
        names = [codec["id"] for codec in used if codec is not None]
    else:
        names = [*_names_in(metadata["codecs"])]
    if unknown := set(names) - _CODECS - _IMAGE_CODECS:
        raise FormatError(
            f"{origin} needs the codec {min(unknown)!r}, which is not known to be safe to run: "
            "exclude= can leave the array out"
        )
    if _IMAGE_CODECS.intersection(names):
        with needs_extra("zarr"):
            import imagecodecs.numcodecs

        imagecodecs.numcodecs.register_codecs(verbose=False)
    return names


def _names_in(codecs: list[Any]) -> Iterator[str]:
    for codec in codecs:
        settings = codec.get("configuration", {})
        yield codec["name"].removeprefix("numcodecs.")
        if "id" in settings:  # which would take the place of the name
            yield settings["id"]
        yield from _names_in([*settings.get("codecs", ()), *settings.get("index_codecs", ())])


def _chunk_names(array: Any) -> Iterator[str]:
    """zarr's own count of stored chunks fails if one array's name begins with another's."""
    sizes = zip(array.shape, array.shards or array.chunks, strict=True)
    grid = [math.ceil(length / size) for length, size in sizes]
    if math.prod(grid) > _MAX_CHUNKS:
        raise FormatError(f"{array.path!r} has more than {_MAX_CHUNKS:,} chunks")
    return map(array.metadata.encode_chunk_key, itertools.product(*map(range, grid)))


def _require_whole_blosc(chunk: Path) -> None:
    """Blosc trusts the length in a chunk's header, and would read on past the end of a cut one."""
    with chunk.open("rb") as stream:
        header = stream.read(16)
    if chunk.stat().st_size < max(int.from_bytes(header[12:], "little"), 16):
        raise FormatError(f"{chunk} is truncated: it is shorter than its header says")
