"""Helpers that keep an error message to one readable line."""

import difflib
from collections.abc import Iterable


def suggest(name: str, valid_names: Iterable[str]) -> str:
    """Returns "; the nearest is 'x'" for the end of a message, or "" if there are no names."""
    by_lower_case = {valid.lower(): valid for valid in valid_names}
    nearest = difflib.get_close_matches(name.lower(), by_lower_case, n=1, cutoff=0)
    if not nearest:
        return ""
    return f"; the nearest is {by_lower_case[nearest[0]]!r}"


def first_line(error: BaseException) -> str:
    """Returns an error's first line. gin adds more lines to any error that passes through it."""
    return str(error).partition("\n")[0]


def one_line(error: BaseException | None) -> str:
    """Returns an error's whole message, with one space in place of each run of white space."""
    return " ".join(str(error).split())


def printable(text: str) -> str:
    """Returns `text` with Python's escapes in place of line breaks and other control characters."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
