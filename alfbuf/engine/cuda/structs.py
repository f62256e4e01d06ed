"""What the kernels are given. Each field is one 64-bit word: a number, or an address."""

from pathlib import Path
from typing import NamedTuple

from alfbuf.engine.device import index, phases, randomness
from alfbuf.engine.device.calls import Fault
from alfbuf.engine.native.instructions import DISCOUNT, IS_PAD, SUM
from alfbuf.engine.plan import MOST_SHARES
from alfbuf.store.tensors import SPARE_ROWS
from alfbuf.system.gpu import THREADS, Source

WARPS = THREADS // 32  # of a block
MOST_TENSORS = 64  # that one call reads from, or writes to
NARROW_BYTES = 32  # One lane copies up to this many, and a whole warp more.
BYTES_FOR_A_WARP = 2**18  # Torch is quicker at more, since it gives them to many warps.
CHUNK_ROWS = 1024


class Leaf(NamedTuple):
    column: int
    bytes: int
    final_source: int


class Buffer(NamedTuple):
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
    all_clear: int
    tally: int
    is_named: int
    priorities: int = 0
    weights: int = 0
    largest: int = 0
    eps: int = 0
    alpha: int = 0
    largest_root: int = 0
    smallest_mass: int = 0
    last_writers: int = 0


class Write(NamedTuple):
    """The addresses of the sources follow it."""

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
    total: int
    is_deferred: bool
    env_ids: int
    positions: int
    priorities: int
    are_doubles: bool


class SampleKind(NamedTuple):
    """The first part of the struct `Sample`, which is the same for all batches of one kind."""

    groups: int
    behind: int
    ahead: int
    before: int
    after: int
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


class SampleCall(NamedTuple):
    """The second part. The addresses of the info's fields follow it, and then the outputs'."""

    size: int
    is_deferred: bool
    may_have_drops: bool
    chunks_per_env: int = 1
    chunk_masses: int = 0
    strand_masses: int = 0
    exact_probabilities: int = 0
    least_probabilities: int = 0


def _constants() -> dict[str, int]:
    tables = index.Cursors, index.EpisodeEntries
    constants = {name.upper(): at for table in tables for at, name in enumerate(table._fields)}
    constants |= {fault.name: fault.value for fault in Fault}
    return constants | {
        "FINAL": index.FINAL,
        "BARRED": index.BARRED,
        "TERMINATED": phases.TERMINATED,
        "TRUNCATED": phases.TRUNCATED,
        "CLOSES": phases.CLOSES,
        "NEXT_CALL": randomness.NEXT_CALL - 2**64,  # the same bits, as a signed word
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


SOURCE = Source(
    file=Path(__file__).with_name("kernels.cuh"),
    constants=tuple(_constants().items()),
    kernels=(
        *("check_write", "make_write"),
        *("check_update", "make_update"),
        *("survey", "make_sample", "weigh_sample"),
    ),
)
