"""The text report of ``alfbuf inspect``, from which a user can tell whether stored data is sane."""

import json
from collections.abc import Mapping, Sequence

from alfbuf.byte_specs import CompressedSpec, RaggedSpec, TextSpec
from alfbuf.files.saved import SavedBuffer, open_saved
from alfbuf.files.summaries import Summary, episode_statistics, number_chunks, value_chunks
from alfbuf.files.text_counts import TextCounts
from alfbuf.formats.description import PART_NAMES, reading
from alfbuf.formats.disk import user_path
from alfbuf.specs import TensorSpec, dtype_name
from alfbuf.store import metadata_slots
from alfbuf.store.schema import METADATA_KEY
from alfbuf.typing import PathLike

_MAX_METADATA_LINE = 300  # In characters.


def describe(path: PathLike) -> str:
    """Returns the report on a saved file or a folder.

    Raises:
        FormatError: if it is damaged, or is not alfbuf's.
    """
    source = user_path(path)
    with reading(source):
        saved = open_saved(source)
        parts = {}
        for name in ("episodes", *PART_NAMES):
            if saved.description.get(name):
                label = "layout" if name == "episodes" else name
                parts[label] = _format_part(saved.description[name])
        return report(saved, f"{printable(saved.description['class'])} in {source}", parts)


def report(
    saved: SavedBuffer, title: str, parts: Mapping[str, str], unread: Sequence[int] = ()
) -> str:
    """Returns the report on a stored buffer: its size, episodes, parts, metadata and fields.

    Args:
        title: the report's first line.
        parts: the text that shows each of the buffer's parts, by its label.
        unread: the indices of the leaves whose values cannot be decoded, and are not summarised.
    """
    lines = [title, _steps_line(saved), f"bytes: {saved.nbytes:,}"]
    if saved.episodes:
        lines += _episode_lines(saved)
    lines += [f"{label}: {printable(text)}" for label, text in parts.items()]
    lines += _metadata_lines(saved, title)
    lines.append("")
    lines += _field_table(saved, unread)
    return "\n".join(lines)


def printable(text: str) -> str:
    """Quotes a text that has control characters, so that a file cannot steer the terminal."""
    return text if text.isprintable() else repr(text)


def _steps_line(saved: SavedBuffer) -> str:
    schema = saved.schema
    sizes = saved.sizes()
    if schema.grows:
        capacity = "any number (it grows)"
    else:
        share_used = sizes.sum() / (schema.envs * schema.max_length)
        capacity = f"{schema.max_length:,} ({share_used:.1%})"
    return (
        f"steps: {sizes.sum():,} of {schema.envs:,} x {capacity}; "
        f"from {sizes.min():,} to {sizes.max():,} an env"
    )


def _episode_lines(saved: SavedBuffer) -> list[str]:
    lines = [f"episodes: {len(saved.listed_episodes.firsts):,} stored, whole or in part"]
    dropped = saved.count_dropped_rows()
    if dropped:
        lines.append(f"dropped steps: {dropped:,}")
    for caption, values in episode_statistics(saved).items():
        summary = Summary()
        summary.add(values)
        lines.append(f"{caption}: {summary.format_range()}; mean {summary.format_mean()}")
    return lines


def _metadata_lines(saved: SavedBuffer, origin: str) -> list[str]:
    """Returns a heading and a line for each key of the metadata. A dict gets one for each item.

    Args:
        origin: names the buffer in the error that damaged metadata raises.
    """
    try:
        slots = saved.array(METADATA_KEY)
    except KeyError:  # Before version 3 there was no metadata.
        return []
    lines = []
    for key, value in metadata_slots.decode(slots, origin).items():
        if value and isinstance(value, dict):
            lines += [_metadata_line(f"{key}.{name}", item) for name, item in value.items()]
        else:
            lines.append(_metadata_line(key, value))
    return ["metadata:", *lines] if lines else []


def _metadata_line(name: str, value: object) -> str:
    text = f"{name}: {json.dumps(value, ensure_ascii=False)}"
    if len(text) > _MAX_METADATA_LINE:
        text = text[:_MAX_METADATA_LINE] + "..."
    escaped = [char if char.isprintable() else repr(char).strip("'") for char in text]
    return "  " + "".join(escaped)


def _field_table(saved: SavedBuffer, unread: Sequence[int]) -> list[str]:
    """Returns the lines of a table with aligned columns, which has one row for each leaf."""
    record = saved.schema.record
    rows = [("field", "dtype", "shape", "mean", "range")]
    for leaf, spec in enumerate(record.specs):
        name = printable(record.paths[leaf] or "(the record)")
        if leaf in unread:
            rows.append((name, "encoded", "", "", ""))
        else:
            rows.append(
                (name, _format_dtype(spec), _format_shape(spec), *_mean_and_range(saved, leaf))
            )
    widths = [max(len(cell) for cell in column) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        cells = [cell.ljust(width) for cell, width in zip(row, widths, strict=True)]
        lines.append("  ".join(cells).rstrip())
    return lines


def _mean_and_range(saved: SavedBuffer, leaf: int) -> tuple[str, str]:
    """Returns a leaf's last two cells. A text field shows its most common values as its range."""
    if isinstance(saved.schema.record.specs[leaf], TextSpec):
        counts = TextCounts()
        for texts in value_chunks(saved, leaf):
            counts.add(texts)
        return "-", str(counts)
    summary = Summary()
    for values in number_chunks(saved, leaf):
        summary.add(values)
    return summary.format_mean(), summary.format_range()


def _format_dtype(spec: TensorSpec) -> str:
    if isinstance(spec, TextSpec):
        return "text"
    if isinstance(spec, CompressedSpec):
        return f"{dtype_name(spec.dtype)} as {spec.codec}"
    return dtype_name(spec.dtype)


def _format_shape(spec: TensorSpec) -> str:
    """Returns the shape as a tuple is printed, with "n" for a ragged field's first axis."""
    if isinstance(spec, RaggedSpec):
        return str(("n", *spec.item_shape)).replace("'", "")
    return str(spec.shape)


def _format_part(part: object) -> str:
    """Returns the description of a part, or of one of its arguments, as the call that makes it."""
    if isinstance(part, list):
        return f"[{', '.join(map(_format_part, part))}]"
    if not isinstance(part, dict):
        return repr(part)
    if "code" in part:
        return f"<{part['code']}>"
    arguments = []
    for name, value in part["with"].items():
        # Fixed statistics may be thousands of numbers.
        shown = "<fixed>" if name == "statistics" and value else _format_part(value)
        arguments.append(f"{name}={shown}")
    return f"{part['part']}({', '.join(arguments)})"
