"""Keeping the shards' copies of a user's own transforms up to date, when an attribute changes."""

import pickle
from collections.abc import Sequence
from typing import TypeAlias

import cloudpickle

from alfbuf.replay import Map, Transform
from alfbuf.replay.part import is_built_in

# Pickled values, by the index of the transform and the name of the attribute.
PickledAttributes: TypeAlias = dict[tuple[int, str], bytes]


class AttributeWatcher:
    """Finds the attributes that the user has changed, in the learner's process.

    It compares pickles, so it also sees a change that was made in place.
    """

    def __init__(self, transforms: Sequence[Transform]) -> None:
        # A `Map` runs in the learner, and a built-in transform has only its assigned settings.
        self._watched = {
            index: transform
            for index, transform in enumerate(transforms)
            if not (isinstance(transform, Map) or is_built_in(type(transform)))
        }
        self._unchanged = self._pickle_all()

    def changed(self) -> PickledAttributes:
        """Returns the current value of each attribute that has ever been seen to change.

        One that has changed back is still included, since a shard may have its other value.
        """
        current = self._pickle_all()
        changed = {
            key: value for key, value in current.items() if value != self._unchanged.get(key)
        }
        for key in changed:
            self._unchanged.pop(key, None)
        return changed

    def _pickle_all(self) -> PickledAttributes:
        """Pickles the attributes that the watched transforms pickle, except for their settings."""
        pickled: PickledAttributes = {}
        for index, transform in self._watched.items():
            state = transform.__getstate__()
            if not isinstance(state, dict):
                continue
            for name, value in state.items():
                if name in vars(transform) and name not in transform.ADJUSTABLE:
                    pickled[index, name] = cloudpickle.dumps(value)
        return pickled


def apply_attributes(
    transforms: Sequence[Transform], new: PickledAttributes, last_applied: PickledAttributes
) -> None:
    """Sets on a shard's `transforms` each attribute of `new` that differs from `last_applied`."""
    for (index, name), pickled in new.items():
        if pickled != last_applied.get((index, name)):
            vars(transforms[index])[name] = pickle.loads(pickled)
