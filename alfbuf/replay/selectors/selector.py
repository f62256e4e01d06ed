"""What a selector must do, and what it is told."""

import abc
import math
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from alfbuf.engine.anchors import ValidAnchors
from alfbuf.engine.plan import DrawRule, Weighting
from alfbuf.errors import FormatError, InvalidValueError, UnsupportedError
from alfbuf.replay.part import Part, State
from alfbuf.specs import CARRIERS, TensorSpec
from alfbuf.store.index import positions_between
from alfbuf.store.inputs import as_integers
from alfbuf.store.schema import Entry, Kind
from alfbuf.store.store import Store
from alfbuf.system.memory import Array

Draw: TypeAlias = tuple[Any, Any, Any]

_OWN = "selector|"  # before the names of slots, so that none is taken for the buffer's own


class Slot(NamedTuple):
    """An array that the buffer keeps for a selector, and shares and saves with its data.

    Attributes:
        spec: of the array; with `per_row`, of one row's part of it.
        per_row: whether it is ``[num_environments, max_length, *spec.shape]``.
        initial: its value in a new buffer; with `per_row`, that of each row when it is written.
    """

    spec: TensorSpec
    per_row: bool = False
    initial: float = 0


class _Slots(dict[str, Array]):
    """Assigning to a name writes into its array, so that the buffer keeps the value."""

    def __setitem__(self, name: str, value: Any) -> None:
        np.copyto(self[name], value)


class Anchors:
    """The valid anchors of one group of envs, for the window that was asked for.

    Attributes:
        envs: the `range` of the group's env ids.
        count: how many valid anchors they have.
        max_length: a position's slot is ``position % max_length``.
        state: the selector's slots by name, as NumPy arrays that it may change. With
            `takes_priorities`, it may also read "priorities", which has one for each row.
    """

    def __init__(self, store: Store, envs: range, count: int) -> None:
        self.envs = envs
        self.count = count
        self.max_length = store.max_length
        arrays = {
            name.removeprefix(_OWN): array
            for name, array in store.state.items()
            if name.startswith(_OWN)
        }
        if "priorities" in store.state:
            arrays["priorities"] = store.state["priorities"].view()
            arrays["priorities"].flags.writeable = False
        self.state: dict[str, Array] = _Slots(arrays)

    def at(self, ranks: Any) -> tuple[Array, Array]:
        """The env ids and positions of the anchors with these numbers, from 0 to ``count - 1``.

        They are numbered env by env, and in each env by slot; or, for a reader that keeps to some
        episodes, by position.
        """
        ranks = as_integers("ranks", ranks).ravel()
        if len(outside := ranks[(ranks < 0) | (ranks >= self.count)]):
            raise InvalidValueError(f"ranks must be from 0 to {self.count - 1}, got {outside[0]}")
        return self._at(ranks)

    def all(self) -> tuple[Array, Array]:
        """The env ids and positions of all of them, env by env, oldest first."""
        raise NotImplementedError

    def _at(self, ranks: Array) -> tuple[Array, Array]:
        raise NotImplementedError


class AnchorsInEnvs(Anchors):
    """All those of a group of envs. `counts` has how many each env of the buffer has."""

    def __init__(self, store: Store, valid: ValidAnchors, counts: Array, envs: range) -> None:
        super().__init__(store, envs, int(counts[envs.start : envs.stop].sum()))
        self._valid = valid
        self._lock = store.lock
        self._first_rank = int(counts[: envs.start].sum())

    def _at(self, ranks: Array) -> tuple[Array, Array]:
        with self._lock:
            return self._valid.at(self._first_rank + ranks)

    def all(self) -> tuple[Array, Array]:
        group = slice(self.envs.start, self.envs.stop)
        with self._lock:
            low, high = self._valid.intervals()
            env_ids, positions = positions_between(low[group], high[group])
            env_ids += self.envs.start
            is_valid = self._valid.holds(env_ids, positions)
        return env_ids[is_valid], positions[is_valid]


class Selector(Part, abc.ABC):
    """Chooses anchors. Subclass it to write your own. Its methods run under the buffer's lock.

    Attributes:
        takes_priorities: set it to True to be given what `update_priority` and ``priorities=`` set.
        correction: importance weights are ``probability ** -correction``.
    """

    takes_priorities: bool = False
    correction: float = 0.0

    def slots(self) -> dict[str, Slot]:
        """The arrays that it needs, by name. Keep all its state in these."""
        return {}

    def mass(self, anchors: Anchors) -> float:
        """The sum of the anchors' weights: 0 if it can draw nothing. It must change nothing."""
        return anchors.count

    @abc.abstractmethod
    def draw(self, anchors: Anchors, size: int, rng: np.random.Generator) -> Draw:
        """The env ids, positions and probabilities of `size` of the `anchors`, each ``[size]``."""

    def choice(self) -> DrawRule | None:
        """How the engine draws in place of `draw`, if it can."""
        return None

    def weighting(self) -> Weighting | None:
        return None

    def entries(self) -> dict[str, Entry]:
        entries = {}
        for name, slot in self.slots().items():
            self._check_slot(name, slot)
            kind = Kind.BY_POSITION if slot.per_row else Kind.WHOLE
            entries[_OWN + name] = Entry(slot.spec, kind, slot.initial)
        if self.takes_priorities:
            real = TensorSpec((), "float64")
            entries["priorities"] = Entry(real, Kind.BY_POSITION)
            entries["largest_priority"] = Entry(real, initial=1)
        return entries

    def _check_slot(self, name: Any, slot: Any) -> None:
        if not isinstance(name, str) or "." in name:
            raise InvalidValueError(f"a slot's name must be a string with no '.', got {name!r}")
        if name == "priorities" and self.takes_priorities:
            raise InvalidValueError("with takes_priorities, no slot can be named 'priorities'")
        if not (isinstance(slot, Slot) and isinstance(slot.spec, TensorSpec)):
            raise InvalidValueError(f"slot {name!r}: expected Slot(TensorSpec), got {slot!r}")
        if slot.spec.dtype is torch.bfloat16:
            raise UnsupportedError(f"slot {name!r}: slots are NumPy arrays, which lack bfloat16")
        with np.errstate(invalid="ignore"):
            held = np.asarray(slot.initial).astype(CARRIERS[slot.spec.dtype])
        if held.dtype.kind in "biu" and (held != slot.initial).any():
            raise InvalidValueError(f"slot {name!r}: {held.dtype} cannot hold {slot.initial!r}")

    def check_state(self, state: State) -> None:
        try:
            for name in ("priorities", "largest_priority") if self.takes_priorities else ():
                self.check_priorities(state[name])
        except InvalidValueError as error:
            raise FormatError(f"the saved {error}") from None

    def check_priorities(self, priorities: Array) -> float:
        """Raises if some of `priorities` cannot be used; else gives the largest."""
        if not self.takes_priorities:
            raise UnsupportedError("priorities need selector=Prioritized()")
        lowest = float(priorities.min(initial=0))
        largest = float(priorities.max(initial=0))
        if not 0 <= lowest <= largest < math.inf:
            wrong = largest if lowest >= 0 else lowest
            raise InvalidValueError(f"priorities must be finite and at least 0, got {wrong}")
        if (weighting := self.weighting()) and not weighting.admits(largest):
            raise InvalidValueError(f"priorities ** alpha must be under 1e280, got {largest}")
        return largest


class EngineSelector(Selector):
    """A selector that the engine runs from its `choice`, and that so has no `draw` of its own."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if {"draw", "mass"} & vars(cls).keys():
            raise UnsupportedError("to draw in your own way, subclass Selector")

    def draw(self, anchors: Anchors, size: int, rng: np.random.Generator) -> Draw:
        raise UnsupportedError(f"only a buffer can draw with {type(self).__name__}")
