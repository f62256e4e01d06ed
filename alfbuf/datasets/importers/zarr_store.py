"""Opening the arrays of a zarr folder or zip file, after checks that zarr itself does not make.

The store's metadata is read here, so that an array's codecs and chunks can be checked before zarr
acts on them. Both of zarr's formats, 2 and 3, are read.
"""

import contextlib
import itertools
import json
import math
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from alfbuf.datasets.importers.metadata import parse_if_json
from alfbuf.datasets.paths import lookup
from alfbuf.errors import FormatError, InvalidValueError
from alfbuf.extras import needs_extra

if TYPE_CHECKING:
    import zarr

ZarrArray: TypeAlias = "zarr.Array[Any]"
ArrayMetadata: TypeAlias = dict[str, Any]  # the JSON that describes an array
_AnyPath: TypeAlias = Path | zipfile.Path

_ARRAY_FILE_2 = ".zarray"
_ATTRIBUTES_FILE_2 = ".zattrs"
_NODE_FILE_3 = "zarr.json"  # describes an array or a group, and has its attributes too

_MAX_CHUNKS = 10**7
_BLOSC_HEADER_BYTES = 16
_BLOSC_LENGTH_OFFSET = 12  # the header ends with the length of the whole chunk

# A store names its own codecs, and numcodecs has one that unpickles. So only these are run.
_COMPRESSORS = {"blosc", "bz2", "gzip", "lz4", "lzma", "zlib", "zstd"}
_FILTERS = {"astype", "bitround", "delta", "fixedscaleoffset", "packbits", "quantize", "shuffle"}
_CHECKSUMS = {"adler32", "crc32", "crc32c", "fletcher32"}
_LAYOUT_CODECS = {"bytes", "sharding_indexed", "transpose"}
_IMAGE_CODECS = {f"imagecodecs_{name}" for name in ("jpeg", "jpeg2k", "jpegxl", "png")}
_SAFE_CODECS = _COMPRESSORS | _FILTERS | _CHECKSUMS | _LAYOUT_CODECS | _IMAGE_CODECS


class ZarrStore:
    """An open zarr folder or zip file. A key is a path in it, such as ``data/action``.

    Args:
        path: the folder or the file.
        stack: gets what has to be closed.
        allow_missing_chunks: whether a chunk that is not stored is read as the fill value.

    Attributes:
        arrays: the metadata of each array, by its key.
    """

    def __init__(self, path: Path, stack: contextlib.ExitStack, allow_missing_chunks: bool) -> None:
        with needs_extra("zarr"):
            import zarr

        self._stack = stack
        self._allow_missing_chunks = allow_missing_chunks
        self._root: _AnyPath
        self._store: zarr.storage.LocalStore | zarr.storage.ZipStore
        if path.is_dir():
            self._root = path
            self._store = zarr.storage.LocalStore(path, read_only=True)
        else:
            self._root = zipfile.Path(stack.enter_context(zipfile.ZipFile(path)))
            self._store = zarr.storage.ZipStore(path, mode="r")
        self.arrays = dict(_find_arrays(self._root))

    def open_array(self, key: str, origin: str) -> ZarrArray:
        """Opens an array, if its codecs are safe and its chunks are there. Errors name `origin`."""
        import zarr

        metadata = self.arrays[key]
        codecs = _codec_names(metadata)
        _prepare_codecs(codecs, origin)
        array = zarr.open_array(
            self._store, path=key, mode="r", zarr_format=metadata["zarr_format"]
        )
        # Only now, because closing a zip store that was never read raises.
        self._stack.callback(self._store.close)
        is_plain_blosc = codecs[-1:] == ["blosc"] and not array.shards
        for name in _chunk_names(array):
            chunk = self._root / key / name
            if chunk.exists():
                if is_plain_blosc and isinstance(chunk, Path):  # a zip file has checksums
                    _require_whole_blosc_chunk(chunk)
            elif not self._allow_missing_chunks:
                raise InvalidValueError(
                    f"the chunk {str(chunk)!r} is missing. Either a copy was cut short, or zarr "
                    "left out a chunk of only the fill value: if so, pass allow_missing_chunks=True"
                )
        return array

    def attributes_of(self, group_key: str) -> dict[str, object]:
        """Returns the attributes of a group, or none if they cannot be read as a dict."""
        group = self._root / group_key
        found = None
        if (group / _NODE_FILE_3).exists():
            found = lookup(parse_if_json((group / _NODE_FILE_3).read_bytes()), "attributes")
        elif (group / _ATTRIBUTES_FILE_2).exists():
            found = parse_if_json((group / _ATTRIBUTES_FILE_2).read_bytes())
        return found if isinstance(found, dict) else {}


def holds_numbers(metadata: ArrayMetadata) -> bool:
    if metadata["zarr_format"] == 2:
        dtype = metadata["dtype"]  # such as "<f4", or a list for a structured one
        return isinstance(dtype, str) and dtype[1] in "biufc"
    return str(metadata["data_type"]).startswith(("bool", "int", "uint", "float", "complex"))


def _find_arrays(folder: _AnyPath, prefix: str = "") -> Iterator[tuple[str, ArrayMetadata]]:
    """Yields the key and the metadata of each array in or below `folder`."""
    for file_name, zarr_format in ((_ARRAY_FILE_2, 2), (_NODE_FILE_3, 3)):
        if (folder / file_name).exists():
            metadata = json.loads((folder / file_name).read_bytes())
            is_group = metadata.get("node_type") == "group" and zarr_format == 3
            if not is_group:
                yield prefix.removesuffix("/"), metadata | {"zarr_format": zarr_format}
                return
    for name in sorted(child.name for child in folder.iterdir() if child.is_dir()):
        yield from _find_arrays(folder / name, f"{prefix}{name}/")


def _codec_names(metadata: ArrayMetadata) -> list[str]:
    """Returns the names of an array's codecs, in the order in which they encode."""
    if metadata["zarr_format"] == 2:
        codecs = [*(metadata.get("filters") or ()), metadata.get("compressor")]
        return [codec["id"] for codec in codecs if codec is not None]
    return list(_nested_codec_names(metadata["codecs"]))


def _nested_codec_names(codecs: list[dict[str, Any]]) -> Iterator[str]:
    """Yields the names in a list of codecs of format 3, in which a codec may have its own."""
    for codec in codecs:
        settings = codec.get("configuration", {})
        yield codec["name"].removeprefix("numcodecs.")
        if "id" in settings:  # which would take the place of the name
            yield settings["id"]
        inner_codecs = [*settings.get("codecs", ()), *settings.get("index_codecs", ())]
        yield from _nested_codec_names(inner_codecs)


def _prepare_codecs(names: list[str], origin: str) -> None:
    """Refuses a codec that is not known to be safe, and registers those for images if needed."""
    unknown = set(names) - _SAFE_CODECS
    if unknown:
        raise FormatError(
            f"{origin} needs the codec {min(unknown)!r}, which is not known to be safe to run: "
            "exclude= can leave the array out"
        )
    if _IMAGE_CODECS.intersection(names):
        with needs_extra("zarr"):
            import imagecodecs.numcodecs

        imagecodecs.numcodecs.register_codecs(verbose=False)


def _chunk_names(array: ZarrArray) -> Iterator[str]:
    """Yields the file name of each chunk that the array should have.

    zarr's own count of stored chunks fails if one array's name begins with another's.
    """
    chunk_shape = array.shards or array.chunks
    grid = [math.ceil(side / step) for side, step in zip(array.shape, chunk_shape, strict=True)]
    if math.prod(grid) > _MAX_CHUNKS:
        raise FormatError(f"{array.path!r} has more than {_MAX_CHUNKS:,} chunks")
    for index in itertools.product(*(range(count) for count in grid)):
        yield array.metadata.encode_chunk_key(index)


def _require_whole_blosc_chunk(chunk: Path) -> None:
    """Raises if a chunk is shorter than its header says, since Blosc would read past its end."""
    with chunk.open("rb") as stream:
        header = stream.read(_BLOSC_HEADER_BYTES)
    stated_length = int.from_bytes(header[_BLOSC_LENGTH_OFFSET:], "little")
    if chunk.stat().st_size < max(stated_length, _BLOSC_HEADER_BYTES):
        raise FormatError(f"{chunk} is truncated: it is shorter than its header says")
