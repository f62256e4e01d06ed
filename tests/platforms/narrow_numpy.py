"""For simulation.py: NumPy 1.26 as it is on Windows, where its default integer has 32 bits.

Only functions can be changed so. The methods and operators of arrays stay as they are on Linux.
"""

import numpy as np

# They give the default integer for Python's integers and for sums of narrow ones. Those that find
# indices, such as `flatnonzero`, give 64 bits on Windows too.
MAKERS = (
    "arange array asanyarray asarray ascontiguousarray atleast_1d empty fromiter full ones zeros"
    " append broadcast_to column_stack concatenate hstack repeat reshape select stack where"
    " cumsum prod sum"
)


def _asks_for_64_bits(argument):
    """Whether it is such a dtype or has one, or holds something that does."""
    if isinstance(argument, list | tuple):
        return any(map(_asks_for_64_bits, argument))
    if isinstance(argument, int | float | range) or argument is int:
        return False
    kind = argument if isinstance(argument, type) else getattr(argument, "dtype", argument)
    return "int64" in str(kind)


def _narrowed(function):
    def call(*arguments, **options):
        result = function(*arguments, **options)
        is_int64 = isinstance(result, np.ndarray | np.generic) and result.dtype == np.int64
        if not is_int64 or _asks_for_64_bits([*arguments, *options.values()]):
            return result
        narrow = result.astype(np.int32)
        # A Python integer that needs 64 bits gets them, but a sum wraps round.
        wraps = function in (np.cumsum, np.prod, np.sum)
        return narrow if wraps or (narrow == result).all() else result

    return call


CHANGES = {name: _narrowed(getattr(np, name)) for name in MAKERS.split()} | {"int_": np.int32}
