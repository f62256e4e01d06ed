"""Checks that the samples of several buffers can share a batch."""

from collections.abc import Iterator, Sequence
from typing import TypeAlias

from alfbuf import nest
from alfbuf.errors import InvalidValueError, StructureError
from alfbuf.replay import Chunk, EpisodeReturn, Map, Normalize, NStep, Scaler
from alfbuf.replay.reader import Reader
from alfbuf.replay.replay_buffer import ReplayBuffer, buffer_of
from alfbuf.store.record import Record

Member: TypeAlias = ReplayBuffer | Reader  # one of the things that are mixed


def require_mixable(buffers: Sequence[Member]) -> None:
    """Raises unless each field has one shape, dtype, device and meaning in all of the buffers."""
    if not (isinstance(buffers, list | tuple) and buffers):
        raise InvalidValueError("buffers: expected a list of at least one ReplayBuffer or Reader")
    for buffer in buffers:
        if not isinstance(buffer, Member):
            kind = type(buffer).__name__
            raise InvalidValueError(f"buffers: expected a ReplayBuffer or a Reader, got a {kind}")
    _require_one_scaling(buffers)
    for index, buffer in enumerate(buffers):
        _require_same_outputs(buffers[0], buffer, index)
    require_same_settings(buffers)


def require_same_settings(buffers: Sequence[Member]) -> None:
    """Raises if two buffers make one field with settings that give it different meanings."""
    first_seen: dict[str, tuple[int, object]] = {}
    for index, buffer in enumerate(buffers):
        for name, value in _settings_that_must_agree(buffer):
            first_index, first_value = first_seen.setdefault(name, (index, value))
            if value != first_value:
                raise InvalidValueError(
                    f"{name} is {first_value} in buffer {first_index} and {value} in buffer "
                    f"{index}, so one field of a batch would have two meanings: "
                    "give both the same"
                )


def _settings_that_must_agree(buffer: Member) -> Iterator[tuple[str, object]]:
    """Yields the name and the value of each setting that decides what a field's values mean.

    `NStep.n` is not one of them, since each sample's ``discount`` accounts for it.
    """
    for transform in buffer.transforms:
        if isinstance(transform, NStep):
            yield "the gamma of NStep", transform.gamma
        elif isinstance(transform, EpisodeReturn):
            yield "the gamma of EpisodeReturn", transform.gamma
    offsets: dict[str, list[list[int]]] = {}
    for transform in buffer.transforms:
        if isinstance(transform, Chunk):
            offsets.setdefault(transform.field, []).append(list(transform.offsets))
    for field, chunks in offsets.items():
        outermost_first = [str(chunk) for chunk in reversed(chunks)]
        yield f"the Chunk of {field!r}", " of ".join(outermost_first)


def _require_one_scaling(buffers: Sequence[Member]) -> None:
    """Raises unless a value is normalized in the same way, whichever buffer it comes from."""
    has_one_buffer = all(buffer_of(each) is buffer_of(buffers[0]) for each in buffers)
    remedy = "Give all of them the same Normalize(..., statistics=), or Map(scaler) with one Scaler"
    for index, buffer in enumerate(buffers):
        normalizers = _normalizers_of(buffer)
        if not has_one_buffer and any(each.statistics is None for each in normalizers):
            raise InvalidValueError(
                f"buffer {index} has Normalize, whose statistics are its own, so the same value "
                f"would be scaled differently in the other buffers. {remedy}"
            )
        if normalizers != _normalizers_of(buffers[0]):
            raise InvalidValueError(
                f"buffers 0 and {index} do not have the same Normalize, so one value would be "
                f"scaled in two ways. {remedy}"
            )
        if _scalers_of(buffer) != _scalers_of(buffers[0]):
            raise InvalidValueError(
                f"buffers 0 and {index} do not have the same Scaler, so one value would be scaled "
                "in two ways. Give each of them Map(scaler), with one Scaler for all"
            )


def _normalizers_of(buffer: Member) -> list[Normalize]:
    return [transform for transform in buffer.transforms if isinstance(transform, Normalize)]


def _scalers_of(buffer: Member) -> list[Scaler]:
    functions = [transform.fn for transform in buffer.transforms if isinstance(transform, Map)]
    return [function for function in functions if isinstance(function, Scaler)]


def _require_same_outputs(first: Member, other: Member, index: int) -> None:
    """Raises unless the batches of buffer number `index` have the form of the first buffer's."""
    nest.assert_same_structure(first.output_spec, other.output_spec)
    record = Record(first.output_spec)
    other_specs = Record(other.output_spec).specs
    for path, spec, other_spec in zip(record.paths, record.specs, other_specs, strict=True):
        if spec.shape != other_spec.shape or spec.dtype != other_spec.dtype:
            raise StructureError(
                f"field {path!r} is {spec} in buffer 0 and {other_spec} in buffer {index}: "
                "give them the same data_spec"
            )
    if first.output_device != other.output_device:
        raise InvalidValueError(
            f"buffer 0 gives batches on {first.output_device} and buffer {index} on "
            f"{other.output_device}: give them the same output_device"
        )
