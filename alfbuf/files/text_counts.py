"""Counts how often each value of a text field occurs, in bounded memory."""

import collections
import hashlib
from collections.abc import Iterable

_MAX_DISTINCT = 50_000
_SHOWN_VALUES = 3
_SHOWN_CHARACTERS = 40

# A character has up to 4 bytes of UTF-8, so these are enough to tell that a text is cut short.
_KEPT_BYTES = 4 * (_SHOWN_CHARACTERS + 1)


class TextCounts:
    """The count of each distinct text. A long text is kept only as its start and its hash.

    Once it knows `_MAX_DISTINCT` texts, it goes on counting those, and ignores any new ones.
    """

    def __init__(self) -> None:
        self._counts = collections.Counter[bytes]()
        self._has_missed_some = False

    def add(self, texts: Iterable[bytes]) -> None:
        """Counts some texts, which are given as UTF-8."""
        for text, count in collections.Counter(texts).items():
            key = text
            if len(text) > _KEPT_BYTES:
                key = text[:_KEPT_BYTES] + hashlib.sha256(text).digest()
            if key in self._counts or len(self._counts) < _MAX_DISTINCT:
                self._counts[key] += count
            else:
                self._has_missed_some = True

    def __str__(self) -> str:
        """Lists the most common texts. They are quoted, so that they cannot steer the terminal."""
        if not self._counts:
            return "no values"
        distinct = f"{len(self._counts):,} distinct"
        if self._has_missed_some:
            distinct = f"over {distinct}; of the first"
        frequent = self._counts.most_common(_SHOWN_VALUES)
        shown = [f"{_quoted(key)} ({count:,})" for key, count in frequent]
        if len(self._counts) > _SHOWN_VALUES:
            shown.append("...")
        return f"{distinct}: {', '.join(shown)}"


def _quoted(key: bytes) -> str:
    text = key[:_KEPT_BYTES].decode(errors="replace")
    return repr(text[:_SHOWN_CHARACTERS]) + ("..." if len(text) > _SHOWN_CHARACTERS else "")
