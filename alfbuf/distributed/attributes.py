"""Bringing changes to the attributes of a user's own transforms to the shards' copies of them."""

import pickle
from collections.abc import Sequence
from typing import TypeAlias

import cloudpickle

from alfbuf.replay import Map, Transform
from alfbuf.replay.part import is_built_in

# Pickled values, by the index of the transform and the name of the attribute.
Attributes: TypeAlias = dict[tuple[int, str], bytes]


class AttributeWatcher:
    """The learner's end. It compares pickles, so that it also sees a change made in place."""

    def __init__(self, transforms: Sequence[Transform]) -> None:
        # A `Map` runs in the learner, and a built-in transform has only its settings.
        self._own = {
            index: transform
            for index, transform in enumerate(transforms)
            if not (isinstance(transform, Map) or is_built_in(type(transform)))
        }
        self._unchanged = self._pickle_all()

    def changed(self) -> Attributes:
        """The current value of each attribute that has ever been seen to change."""
        current = self._pickle_all()
        changed = {
            key: value for key, value in current.items() if value != self._unchanged.get(key)
        }
        for key in changed:
            self._unchanged.pop(key, None)
        return changed

    def _pickle_all(self) -> Attributes:
        pickled: Attributes = {}
        for index, transform in self._own.items():
            state = transform.__getstate__()
            for name, value in state.items() if isinstance(state, dict) else ():
                if name in vars(transform) and name not in transform.ADJUSTABLE:
                    pickled[index, name] = cloudpickle.dumps(value)
        return pickled


def apply_attributes(transforms: Sequence[Transform], new: Attributes, old: Attributes) -> None:
    """The shard's end. `old` is what it applied the last time."""
    for (index, name), pickled in new.items():
        if pickled != old.get((index, name)):
            vars(transforms[index])[name] = pickle.loads(pickled)
