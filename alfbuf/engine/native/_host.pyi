"""The extension module that is built from the C files in this folder.

Unless a docstring says otherwise, an array must be contiguous, int64 and large enough. The C does
not check that.
"""

from collections.abc import Sequence

import numpy as np
import torch

from alfbuf.engine.interface import PreparedPlan
from alfbuf.engine.plan import Setting
from alfbuf.store.codecs import Codec
from alfbuf.system.memory import Array

# The sizes of two C structs, by which Python notices a module that was built from other sources.
STORE_BYTES: int
PREPARED_PLAN_BYTES: int

def crc32(data: bytes | Array, value: int = 0, /) -> int:
    """Returns the same as `zlib.crc32`."""

def add_leaf_terms(sums: Array, salt: int, rows: Array, /) -> None:
    """Adds one leaf's terms to the uint64 checksums ``[n]``, given the bytes of its n rows."""

def xor_if_simpler(value: Array, reference: Array, /) -> bytes:
    """Returns a value's bytes, XORed with its field's reference if that makes them simpler."""

def join_ragged(
    rows: Array, item_shape: tuple[int, ...], dtype: np.dtype[np.generic], is_bfloat16: bool, /
) -> tuple[torch.Tensor, torch.Tensor] | None:
    """Returns the values and the lengths of a `Ragged`, given an array of `bytes` objects.

    It returns None if one of those holds only a part of an item.
    """

def new_array(shape: tuple[int, ...], dtype: np.dtype[np.generic], /) -> Array:
    """Returns an uninitialised array. A large one may reuse the memory of one that was freed."""

def new_outputs(
    leading_shape: tuple[int, ...],
    layouts: tuple[tuple[tuple[int, ...], np.dtype[np.generic], bool], ...],
    /,
) -> tuple[list[Array], list[torch.Tensor]]:
    """Returns an uninitialised array for each layout, and a tensor over each array's memory.

    A layout is the shape that follows `leading_shape`, the array's dtype, and whether the tensor's
    dtype is bfloat16.
    """

def copy_word(infos: Array, field: int, /) -> torch.Tensor:
    """Returns a copy of ``infos[..., field]``, for anchor infos or row infos."""

def copy_real(infos: Array, field: int, /) -> torch.Tensor:
    """Returns ``infos[..., field]`` as float32s, for a field that holds the bits of float64s."""

def copy_flag(infos: Array, field: int, flag: int, /) -> torch.Tensor:
    """Returns whether each of ``infos[..., field]`` has the bit `flag`."""

class NativeEngine:
    """The base class that gives `HostEngine` its methods in C.

    A method returns one of the statuses of interface.py, unless its docstring says otherwise. A
    `rule` is an `AnchorRule` as an array.
    """

    def bind(
        self,
        store_struct: bytes,
        kept_alive: object,
        structure: object,
        observation_structure: object,
        weighting: tuple[Setting, ...],
        codecs: tuple[Codec | None, ...],
        /,
    ) -> None:
        """Sets what all later calls work on. A call that is under way keeps the old binding.

        Args:
            store_struct: the packed C struct Store.
            kept_alive: an object that owns all the arrays to which that struct points.
            structure: a nest that has the containers of a record, with its leaves in order.
            observation_structure: such a nest for a final observation, if the store takes those.
            weighting: the settings alpha and eps, or none.
            codecs: for each leaf, its codec if it is compressed, and else None.
        """

    # `Engine` describes these six methods.

    def append(
        self,
        record: object,
        env_ids: object,
        mode: int,
        final: object,
        priorities: object,
        extents: Array | None,
        /,
    ) -> int: ...
    def draw(self, prepared: PreparedPlan, anchor_infos: Array, mode: int, /) -> int: ...
    def read(
        self,
        prepared: PreparedPlan,
        anchor_infos: Array,
        row_infos: Array,
        outputs: Sequence[Array],
        mode: int,
        /,
    ) -> int: ...
    def sample(
        self,
        prepared: PreparedPlan,
        anchor_infos: Array,
        row_infos: Array,
        outputs: Sequence[Array],
        mode: int,
        /,
    ) -> int: ...
    def update(
        self, env_ids: object, positions: object, priorities: object, mode: int, /
    ) -> int: ...
    def take(self, count: int, outputs: Sequence[Array], /) -> int: ...
    def copy_rows(
        self,
        leaves: list[int],
        env_ids: Array,
        positions: Array,
        outputs: Sequence[Array],
        edits: Array | None,
        /,
    ) -> int:
        """Does the work of `Engine.gather`, and returns whether the copies are intact."""

    def copy_values(
        self,
        leaves: list[int],
        handles: list[Array],
        outputs: list[Array],
        env_ids: Array,
        positions: Array,
        edits: Array | None,
        /,
    ) -> int:
        """Does the work of `Engine.read_values`, and returns whether the values are intact."""

    def find_statistics(self, moments: Array, means: Array, stds: Array, /) -> int:
        """Brings the running statistics of a packed struct Moments up to date.

        It fills the float64 `means` and `stds`, and takes the lock itself.
        """

    # The caller of the next eight methods holds the store's lock.

    def find_intervals(self, rule: Array, low: Array, high: Array, /) -> int:
        """Fills `low` and `high`, ``[envs]``, between which each env's valid anchors lie."""

    def count_anchors(self, rule: Array, counts: Array, /) -> int:
        """Fills `counts`, ``[envs]``, with the number of each env's valid anchors."""

    def test_anchors(self, rule: Array, envs: Array, positions: Array, valid: Array, /) -> int:
        """Fills the bools `valid`, ``[N]``, with whether each of N rows is a valid anchor."""

    def find_ranks(self, rule: Array, envs: Array, ranks: Array, positions: Array, /) -> int:
        """Fills `positions`, given each anchor's number among the valid anchors of its env."""

    def find_runs(self, rule: Array, rows: Array, by_episode: bool, found: Array, /) -> int:
        """Returns how many unbroken runs of valid anchors lie within some runs of `rows`.

        It fills `found` with as many of them as fit. Both arrays are ``[3, n]``: each run's env,
        its first position and its end. With `by_episode`, a run also ends where its episode does.
        """

    def locate_rows(self, envs: Array, positions: Array, row_infos: Array, /) -> int:
        """Fills a row info for each of some rows, as if each were a sample of one step."""

    def take_key(self, keys: Array, /) -> int:
        """Advances the generator by one call, and fills `keys` with its key and then subkeys."""

    def take_new(self, prepared: PreparedPlan, anchor_infos: Array, /) -> int:
        """Gives each group's first samples the windows that `Online` has not given yet."""

    # The remaining methods read no rows and no index, so they need no lock.

    def locate_numbers(self, runs: Array, stride: int, numbers: Array, envs: Array, /) -> int:
        """Replaces anchors' `numbers` by their positions, and fills in their `envs`.

        `runs` is ``[3, n]``: each run's env, its first position, and the number after its last.
        """

    def shuffle_numbers(self, key: int, limit: int, numbers: Array, /) -> int:
        """Replaces `numbers` by their images under a permutation of ``range(limit)``."""

    def choose_goals(self, prepared: PreparedPlan, anchor_infos: Array, row_infos: Array, /) -> int:
        """Applies a plan's relabelling to row infos that were filled without it."""

    def relabels_terminated(self, row_infos: Array, /) -> int:
        """Returns whether any row of an episode that terminated has got a new goal."""

    def put_rewards(
        self,
        row_infos: Array,
        rewards: object,
        leaf: int,
        output: Array,
        limit: int,
        gamma: float,
        /,
    ) -> int:
        """Sets `output`, at each relabelled step, to the discounted sum of its new `rewards`.

        There are `limit` of those for each row, with the spec of the stored `leaf`. The call is
        REFUSED if they have to be converted first.
        """
