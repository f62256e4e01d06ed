"""The base classes of selectors, and the `Anchors` and `Slot`s that a selector works with."""

import abc
import math
from typing import NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt
import torch

from alfbuf.engine.anchors import ValidAnchors
from alfbuf.engine.plan import DrawRule, Weighting
from alfbuf.errors import FormatError, InvalidValueError, UnsupportedError
from alfbuf.replay.part import Part, State
from alfbuf.specs import NUMPY_DTYPES, TensorSpec
from alfbuf.store.index import positions_between
from alfbuf.store.inputs import as_integers
from alfbuf.store.schema import Entry, Kind
from alfbuf.store.store import Store
from alfbuf.system.memory import Array
from alfbuf.typing import Integers, Numbers

# What `Selector.draw` returns: env ids, positions and probabilities.
Draw: TypeAlias = tuple[Integers, Integers, Numbers]

# The state's name for a slot begins with this, so that it cannot clash with the buffer's arrays.
_SLOT_PREFIX = "selector|"


class Slot(NamedTuple):
    """Declares an array that the buffer keeps for a selector, and shares and saves with its data.

    Attributes:
        spec: the shape and dtype of the array, or with `per_row`, of one row's part of it.
        per_row: whether the array has a value for each row, so that its shape is
            ``[num_environments, max_length, *spec.shape]``.
        initial: its value in a new buffer. With `per_row`, each row also gets this value when it
            is written.
    """

    spec: TensorSpec
    per_row: bool = False
    initial: float = 0


class _SlotArrays(dict[str, Array]):
    """A dict in which an assignment writes into the array, so that the buffer keeps the value."""

    def __setitem__(self, name: str, value: npt.ArrayLike) -> None:
        np.copyto(self[name], value)


class Anchors(abc.ABC):
    """The valid anchors of one group of envs, for the window that was asked for.

    The buffer makes this object from its `store`, and passes it to a selector's `draw` and `mass`.

    Attributes:
        envs: the `range` of the group's env ids.
        count: how many valid anchors those envs have.
        max_length: the length of each env's ring. In an array that has a value for each row, that
            of a row is at ``[env_id, position % max_length]``.
        state: the selector's slots by name, as NumPy arrays that it may change. With
            `takes_priorities`, it may also read "priorities", which has one for each row.
    """

    def __init__(self, store: Store, envs: range, count: int) -> None:
        self.envs = envs
        self.count = count
        self.max_length = store.max_length
        arrays = {
            name.removeprefix(_SLOT_PREFIX): array
            for name, array in store.state.items()
            if name.startswith(_SLOT_PREFIX)
        }
        if "priorities" in store.state:
            arrays["priorities"] = store.state["priorities"].view()
            arrays["priorities"].flags.writeable = False
        self.state: dict[str, Array] = _SlotArrays(arrays)

    def at(self, ranks: Integers) -> tuple[Array, Array]:
        """Finds anchors by their numbers, without listing them all.

        The anchors are numbered env by env, and within an env by their place in its ring. For a
        reader that keeps to some episodes, they are numbered by position within an env.

        Args:
            ranks: N numbers, each from 0 to ``count - 1``.

        Returns:
            The env ids and the positions of those anchors, each int64 ``[N]``.

        Raises:
            InvalidValueError: if a number is out of range.
        """
        numbers = as_integers("ranks", ranks).ravel()
        outside = numbers[(numbers < 0) | (numbers >= self.count)]
        if len(outside):
            raise InvalidValueError(f"ranks must be from 0 to {self.count - 1}, got {outside[0]}")
        return self._at(numbers)

    @abc.abstractmethod
    def all(self) -> tuple[Array, Array]:
        """Returns all their env ids and positions, ``[count]``, env by env and oldest first."""

    @abc.abstractmethod
    def _at(self, ranks: Array) -> tuple[Array, Array]:
        """Does the work of `at`, for numbers ``[N]`` that are known to be in range."""


class AnchorsInEnvs(Anchors):
    """All the valid anchors of a group of envs, as the engine keeps track of them.

    Args:
        valid: the valid anchors of the whole buffer.
        counts: how many of those each env of the buffer has.
        envs: the group.
    """

    def __init__(self, store: Store, valid: ValidAnchors, counts: Array, envs: range) -> None:
        super().__init__(store, envs, int(counts[envs.start : envs.stop].sum()))
        self._valid = valid
        self._lock = store.lock
        self._anchors_before_group = int(counts[: envs.start].sum())

    def all(self) -> tuple[Array, Array]:
        group = slice(self.envs.start, self.envs.stop)
        with self._lock:
            firsts, stops = self._valid.intervals()
            env_ids, positions = positions_between(firsts[group], stops[group])
            env_ids += self.envs.start
            is_valid = self._valid.holds(env_ids, positions)
        return env_ids[is_valid], positions[is_valid]

    def _at(self, ranks: Array) -> tuple[Array, Array]:
        with self._lock:
            return self._valid.at(self._anchors_before_group + ranks)


class Selector(Part, abc.ABC):
    """Chooses the anchors of a batch. To write your own, subclass it and write `draw`.

    `draw` and `mass` run under the buffer's lock.

    Attributes:
        takes_priorities: set it to True to have the buffer keep the priorities that are given to
            `update_priority` and ``priorities=``. They are then in ``anchors.state``.
        correction: importance weights are ``probability ** -correction``, divided by the largest
            in the batch.
    """

    takes_priorities: bool = False
    correction: float = 0.0

    def slots(self) -> dict[str, Slot]:
        """Declares, by name, the arrays in which this selector keeps all its state."""
        return {}

    def mass(self, anchors: Anchors) -> float:
        """Returns the sum of the weights of some anchors, or 0 if it can draw none of them.

        By default each anchor weighs 1. This method must change nothing.

        Args:
            anchors: the valid anchors of one group of envs, of which there is at least one.
        """
        return anchors.count

    @abc.abstractmethod
    def draw(self, anchors: Anchors, size: int, rng: np.random.Generator) -> Draw:
        """Chooses the anchors of one batch, or of one of its groups.

        Args:
            anchors: the valid anchors to choose from, and this selector's state.
            size: how many to choose. An anchor may be chosen more than once.
            rng: the generator to take all randomness from. It follows the buffer's seed.

        Returns:
            The env ids, the positions and the probabilities of the chosen anchors, each ``[size]``.
            A probability must be more than 0 and at most 1.
        """

    def draw_rule(self) -> DrawRule | None:
        """Returns the rule by which the engine draws for this selector, or None to call `draw`."""
        return None

    def weighting(self) -> Weighting | None:
        """Returns how the engine's sum trees turn priorities into weights, if it draws by those."""
        return None

    def entries(self) -> dict[str, Entry]:
        entries = {}
        for name, slot in self.slots().items():
            self._check_slot(name, slot)
            indexing = Kind.BY_POSITION if slot.per_row else Kind.WHOLE
            entries[_SLOT_PREFIX + name] = Entry(slot.spec, indexing, slot.initial)
        if self.takes_priorities:
            priority = TensorSpec((), "float64")
            entries["priorities"] = Entry(priority, Kind.BY_POSITION)
            entries["largest_priority"] = Entry(priority, initial=1)
        return entries

    def check_state(self, state: State) -> None:
        if not self.takes_priorities:
            return
        try:
            self.check_priorities(state["priorities"])
            self.check_priorities(state["largest_priority"])
        except InvalidValueError as error:
            raise FormatError(f"the saved {error}") from None

    def check_priorities(self, priorities: Array) -> float:
        """Returns the largest of `priorities`, or raises if this selector cannot use them all."""
        if not self.takes_priorities:
            raise UnsupportedError("priorities need selector=Prioritized()")
        lowest = float(priorities.min(initial=0))
        largest = float(priorities.max(initial=0))
        if not 0 <= lowest <= largest < math.inf:
            wrong = largest if lowest >= 0 else lowest
            raise InvalidValueError(f"priorities must be finite and at least 0, got {wrong}")
        weighting = self.weighting()
        if weighting and not weighting.admits(largest):
            raise InvalidValueError(f"priorities ** alpha must be under 1e280, got {largest}")
        return largest

    def _check_slot(self, name: object, slot: object) -> None:
        """Raises unless a buffer can keep this entry of what a user's `slots` returned."""
        if not isinstance(name, str) or "." in name:
            raise InvalidValueError(f"a slot's name must be a string with no '.', got {name!r}")
        if name == "priorities" and self.takes_priorities:
            raise InvalidValueError("with takes_priorities, no slot can be named 'priorities'")
        if not (isinstance(slot, Slot) and isinstance(slot.spec, TensorSpec)):
            raise InvalidValueError(f"slot {name!r}: expected Slot(TensorSpec), got {slot!r}")
        if slot.spec.dtype is torch.bfloat16:
            raise UnsupportedError(f"slot {name!r}: slots are NumPy arrays, which lack bfloat16")
        with np.errstate(invalid="ignore"):
            converted = np.asarray(slot.initial).astype(NUMPY_DTYPES[slot.spec.dtype])
        is_bool_or_integer = converted.dtype.kind in "biu"
        if is_bool_or_integer and (converted != slot.initial).any():
            raise InvalidValueError(
                f"slot {name!r}: {converted.dtype} cannot hold {slot.initial!r}"
            )


class EngineSelector(Selector):
    """A selector for which the engine draws, by its `draw_rule`.

    Its `draw` and `mass` are never called, so a subclass that defines either is refused.
    """

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "draw" in vars(cls) or "mass" in vars(cls):
            raise UnsupportedError("to draw in your own way, subclass Selector")

    def draw(self, anchors: Anchors, size: int, rng: np.random.Generator) -> Draw:
        raise UnsupportedError(f"only a buffer can draw with {type(self).__name__}")
