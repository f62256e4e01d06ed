"""The parameters of the kernels, and the constants that they are compiled with.

The headers declare structs with the same fields in the same order, and a test compares the two.
Each field is one 64-bit word, which is a number or an address on the device. 0 is the null address.
"""

from pathlib import Path
from typing import NamedTuple

from alfbuf.engine.device import index, phases, randomness
from alfbuf.engine.device.calls import Fault
from alfbuf.engine.native.instructions import DISCOUNT, IS_PAD, SUM
from alfbuf.engine.plan import MOST_SHARES
from alfbuf.store.tensors import SPARE_ROWS
from alfbuf.system.gpu import THREADS, Source

LANES = 32  # The threads of a warp.
WARPS = THREADS // LANES  # The warps of a block.
MOST_TENSORS = 64  # The most tensors that one call reads from, or writes to.
NARROW_BYTES = 32  # One lane copies a value of up to this size. A whole warp copies a wider one.
MOST_BYTES_FOR_A_WARP = 2**18  # Torch copies more than this faster, as it uses many warps.
CHUNK_ROWS = 1024  # One warp sums the weights of this many rows.


class Leaf(NamedTuple):
    """Describes one stored leaf.

    Attributes:
        column: The address of its values.
        bytes: The size of its value in one row.
        final_source: The index of its final observation among a write's sources, or -1.
    """

    column: int
    bytes: int
    final_source: int


class Buffer(NamedTuple):
    """The first parameter of every kernel, which describes the buffer.

    The fields that are not listed are the attributes of the same name in the device engine's
    `Index`, `DeviceState` and `Priorities`. A tensor that the buffer lacks has the address 0.

    Attributes:
        phase_after_gap: The phase that every env gets after a refused write.
        leaves: The address of an array of `Leaf`.
        leaf_count: The length of that array.
        terminated: The index of that leaf, or -1 if the buffer has no episodes.
        truncated: The index of that leaf, or -1.
        tally: The address of the `FaultTally` that buffer.cuh declares.
        is_env_seen: The address of one int32 for each env, with which a write finds repeated ids.
    """

    envs: int
    max_length: int
    marks_final_rows: bool
    phase_after_gap: int
    leaves: int
    leaf_count: int
    terminated: int
    truncated: int
    cursor_table: int
    marked_positions: int
    episode_rows: int
    episode_table: int
    cut_stops: int
    generator: int
    is_fault_free: int
    tally: int
    is_env_seen: int
    priorities: int = 0
    weights: int = 0
    largest: int = 0
    eps: int = 0
    alpha: int = 0
    largest_root: int = 0
    smallest_mass: int = 0
    last_writers: int = 0


class Write(NamedTuple):
    """The parameter of an add. The addresses of its *sources* follow it.

    The sources are the tensors to copy from: the leaves, and then those of any final observation.

    Attributes:
        envs: The number of envs to write to.
        time: The number of steps for each.
        env_ids: The address of their ids, or 0 for all envs.
        priorities: The address of the steps' priorities, or 0 for the largest so far.
        are_doubles: Whether those are float64, and not float32.
        effects: The address of the table of `Effects`, by code.
        closes_episodes: Whether the episodes close after the last step, whatever its flags.
        refuses_endings: Whether a flagged step is a fault, as its final observation is missing.
        is_checked: Whether the kernel `check_write` runs first.
        is_deferred: Whether nobody reads back the result of that check.
    """

    envs: int
    time: int
    env_ids: int
    priorities: int
    are_doubles: bool
    effects: int
    closes_episodes: bool
    refuses_endings: bool
    is_checked: bool
    is_deferred: bool


class Update(NamedTuple):
    """The parameter of an update of priorities.

    Attributes:
        total: The number of priorities.
        is_deferred: Whether nobody reads back the result of the check.
        env_ids: The address of the env ids.
        positions: The address of the positions.
        priorities: The address of the priorities.
        are_doubles: Whether those are float64, and not float32.
    """

    total: int
    is_deferred: bool
    env_ids: int
    positions: int
    priorities: int
    are_doubles: bool


class SamplePlan(NamedTuple):
    """The first part of the struct `Sample`, which is the same for all the batches of one plan.

    The fields that are not listed are those of the same name in `Plan`, `AnchorRule` and `Window`.

    Attributes:
        pads: Whether the window's boundary is "pad".
        has_final_rows: The window's `final_rows`.
        beta: The address of that setting, or 0 if all anchors weigh the same.
        shares: The address of an array of `Share`.
        share_count: The length of that array.
        instructions: The address of an array of `Instruction`, with the narrow ones first.
        narrow_instructions: The number of those that one lane runs by itself.
        instruction_count: The length of that array.
    """

    groups: int
    window_behind: int
    window_ahead: int
    reach_behind: int
    reach_ahead: int
    is_within: bool
    must_be_step: bool
    bars_cut: bool
    burn_in: int
    width: int
    pads: bool
    has_final_rows: bool
    beta: int
    shares: int
    share_count: int
    instructions: int
    narrow_instructions: int
    instruction_count: int


class Share(NamedTuple):
    """The addresses of the two settings of a plan's `Share`."""

    steps: int
    ratio: int


class SampleCall(NamedTuple):
    """The second part of `Sample`. The addresses of the info's fields and the outputs follow it.

    The last four fields are the addresses of float64 scratch arrays. They are 0 if the kernel
    `sum_chunks` does not run. drawing.cuh explains chunks and pools.

    Attributes:
        size: The number of anchors for each group.
        is_deferred: Whether nobody reads back if there was an anchor to draw.
        may_have_drops: Whether some episode may be dropped.
        chunks_per_env: The number of chunks in each env's ring.
        chunk_masses: The sum of the weights in each chunk, ``[pools, chunks]``.
        lane_masses: Each lane's part of that sum, ``[pools, chunks, LANES]``.
        exact_probabilities: Each anchor's probability, ``[groups, size]``. The importance weights
            are computed from these, because the info's `probabilities` are only float32.
        least_probabilities: The least of those in each group, ``[groups]``.
    """

    size: int
    is_deferred: bool
    may_have_drops: bool
    chunks_per_env: int = 1
    chunk_masses: int = 0
    lane_masses: int = 0
    exact_probabilities: int = 0
    least_probabilities: int = 0


def _macros() -> dict[str, int]:
    """Returns the constants that the headers use and do not define."""
    macros = {
        "FINAL": index.FINAL,
        "BARRED": index.BARRED,
        "TERMINATED": phases.TERMINATED,
        "TRUNCATED": phases.TRUNCATED,
        "CLOSES": phases.CLOSES,
        "CALL_MULTIPLIER": randomness.as_int64(randomness.CALL_MULTIPLIER),
        "SPARE_ROWS": SPARE_ROWS,
        "MOST_SHARES": MOST_SHARES,
        "THREADS": THREADS,
        "MOST_TENSORS": MOST_TENSORS,
        "NARROW_BYTES": NARROW_BYTES,
        "CHUNK_ROWS": CHUNK_ROWS,
        "SUM": SUM,
        "DISCOUNT": DISCOUNT,
        "IS_PAD": IS_PAD,
    }
    # Each field of these tables gives its index a name, such as NEXT or STEPS_STOP.
    for fields in (index.Cursors._fields, index.EpisodeEntries._fields):
        for field_index, name in enumerate(fields):
            macros[name.upper()] = field_index
    for fault in Fault:
        macros[fault.name] = fault.value
    return macros


SOURCE = Source(
    file=Path(__file__).with_name("kernels.cuh"),
    constants=tuple(_macros().items()),
    kernels=(
        "check_write",
        "make_write",
        "check_update",
        "make_update",
        "sum_chunks",
        "make_sample",
        "weigh_sample",
    ),
)
