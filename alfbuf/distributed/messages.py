"""What is sent to a shard, and what it sends back.

Env ids and positions in these messages are those of the whole `ShardedReplay`.
"""

from typing import NamedTuple

from alfbuf.distributed.attributes import PickledAttributes
from alfbuf.system.memory import Array


class Chunk(NamedTuple):
    """The next rows of ``n`` envs, as a ring stores them.

    Attributes:
        env_ids: ``[n]``.
        sequence_numbers: ``[n]``. Each is one more than in the env's previous chunk. Any other
            value tells the shard that rows were lost in between, or that the writer has changed.
        lengths: ``[n]``, the number of rows of each env.
        begins_with_final_row: ``[n]``, whether the env's first row here is a final row.
        leaves: for each leaf of the spec, ``[n, lengths.max(), ...]``.
        priorities: ``[n, lengths.max()]``, or None if the selector has no priorities.
    """

    env_ids: Array
    sequence_numbers: Array
    lengths: Array
    begins_with_final_row: Array
    leaves: list[Array]
    priorities: Array | None


class PriorityUpdates(NamedTuple):
    """New priorities for some rows. The three arrays have one axis, of the same length."""

    env_ids: Array
    positions: Array
    priorities: Array

    def where(self, mask: Array) -> "PriorityUpdates":
        """Returns the updates for which `mask` is true."""
        return PriorityUpdates(self.env_ids[mask], self.positions[mask], self.priorities[mask])


class SampleRequest(NamedTuple):
    """Asks a shard for its mass, and for `size` samples, which may be 0.

    `batch_length`, `boundary`, `burn_in` and `fields` are the arguments of ``get_batch``.

    Attributes:
        settings: the values of the assigned settings, for the selector and then each transform.
        attributes: the attributes of the user's own transforms that have changed.
    """

    size: int
    batch_length: int | None
    boundary: str
    burn_in: int
    fields: tuple[str, ...] | None
    settings: list[dict[str, object]]
    attributes: PickledAttributes


class Samples(NamedTuple):
    """Some samples, along the first axis of every array.

    `leaves` are those of the batch, and the other fields are as in `BatchInfo`.
    """

    probabilities: Array
    env_ids: Array
    positions: Array
    mask: Array
    is_first: Array
    is_last: Array
    leaves: list[Array]

    def arrays(self) -> list[Array]:
        """Returns all arrays in one list, so that they can be treated alike."""
        *info_arrays, leaves = self
        return [*info_arrays, *leaves]

    @classmethod
    def from_arrays(cls, arrays: list[Array]) -> "Samples":
        """Undoes `arrays`."""
        probabilities, env_ids, positions, mask, is_first, is_last, *leaves = arrays
        return cls(probabilities, env_ids, positions, mask, is_first, is_last, leaves)


class SampleResponse(NamedTuple):
    """A shard's answer to a `SampleRequest`.

    Attributes:
        mass: the shard's total sampling weight. That is the number of its valid anchors under
            `Uniform`, and the sum of their weights under `Prioritized`.
        samples: what was drawn, with probabilities within this shard. It is None if the mass or
            the requested size is 0.
        error: the traceback, if drawing raised.
    """

    mass: float
    samples: Samples | None = None
    error: str | None = None


class ShardReply(NamedTuple):
    """What every call to a shard returns.

    Attributes:
        num_rows: the number of rows that the shard stores.
        next_positions: for each of its envs, the position that the next row will get.
        sample_response: the answer to the call's `SampleRequest`, if it had one.
    """

    num_rows: int
    next_positions: Array
    sample_response: SampleResponse | None
