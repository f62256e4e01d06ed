"""What buffers must have in common for their samples to share a batch."""

from collections.abc import Iterator, Sequence

from alfbuf import nest
from alfbuf.errors import InvalidValueError, StructureError
from alfbuf.replay import Chunk, EpisodeReturn, Map, Normalize, NStep, Scaler
from alfbuf.replay.replay_buffer import ReplayBuffer
from alfbuf.store.record import Record


def require_mixable(buffers: Sequence[ReplayBuffer]) -> None:
    """Raises unless each field has one shape, dtype, device and meaning in all of the buffers."""
    if not (isinstance(buffers, list | tuple) and buffers):
        raise InvalidValueError("buffers: expected a list of at least one ReplayBuffer")
    for buffer in buffers:
        if not isinstance(buffer, ReplayBuffer):
            kind = type(buffer).__name__
            raise InvalidValueError(f"buffers: expected a ReplayBuffer, got a {kind}")
    _require_one_scaling(buffers)
    for index, buffer in enumerate(buffers):
        _require_same_outputs(buffers[0], buffer, index)
    require_same_settings(buffers)


def require_same_settings(buffers: Sequence[ReplayBuffer]) -> None:
    """Raises if two buffers make one field with settings that give it different meanings."""
    first_seen: dict[str, tuple[int, object]] = {}
    for index, buffer in enumerate(buffers):
        for name, value in _settings_with_meaning(buffer):
            first_index, first_value = first_seen.setdefault(name, (index, value))
            if value != first_value:
                raise InvalidValueError(
                    f"{name} is {first_value} in buffer {first_index} and {value} in buffer "
                    f"{index}, so one field of a batch would have two meanings: "
                    "give both the same"
                )


def _settings_with_meaning(buffer: ReplayBuffer) -> Iterator[tuple[str, object]]:
    """`NStep.n` is not one of them, since each sample's ``discount`` accounts for it."""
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
        yield f"the Chunk of {field!r}", " of ".join(map(str, reversed(chunks)))


def _require_one_scaling(buffers: Sequence[ReplayBuffer]) -> None:
    if all(buffer is buffers[0] for buffer in buffers):
        return
    for index, buffer in enumerate(buffers):
        if any(isinstance(transform, Normalize) for transform in buffer.transforms):
            raise InvalidValueError(
                f"buffer {index} has Normalize, whose statistics are its own, so the same value "
                "would be scaled differently in the other buffers. Mix buffers without "
                "Normalize, and give each of them Map(scaler), with one Scaler for all"
            )
        if _scalers_of(buffer) != _scalers_of(buffers[0]):
            raise InvalidValueError(
                f"buffers 0 and {index} do not have the same Scaler, so one value would be scaled "
                "in two ways. Give each of them Map(scaler), with one Scaler for all"
            )


def _scalers_of(buffer: ReplayBuffer) -> list[Scaler]:
    functions = [transform.fn for transform in buffer.transforms if isinstance(transform, Map)]
    return [function for function in functions if isinstance(function, Scaler)]


def _require_same_outputs(first: ReplayBuffer, other: ReplayBuffer, index: int) -> None:
    nest.assert_same_structure(first.output_spec, other.output_spec)
    ours = Record(first.output_spec)
    theirs = Record(other.output_spec)
    for path, one, two in zip(ours.paths, ours.specs, theirs.specs, strict=True):
        if (one.shape, one.dtype) != (two.shape, two.dtype):
            raise StructureError(
                f"field {path!r} is {one} in buffer 0 and {two} in buffer {index}: "
                "give them the same data_spec"
            )
    if first.output_device != other.output_device:
        raise InvalidValueError(
            f"buffer 0 gives batches on {first.output_device} and buffer {index} on "
            f"{other.output_device}: give them the same output_device"
        )
