"""The C monitor for Python 3.14 and later.

There, a ``with`` statement can raise KeyboardInterrupt just after an ``__enter__`` that is in C,
and then never calls ``__exit__``. It cannot after one that is in Python.
"""

from typing import Any

from alfbuf.kernels import _core  # type: ignore[attr-defined]

_Base: Any = _core.Monitor


class Monitor(_Base):  # type: ignore[misc]
    def __enter__(self) -> bool:
        taken: list[bool] = []
        try:
            taken.extend(map(_Base.__enter__, [self]))  # recorded before any interrupt can come
        except BaseException:
            if taken:
                self.release()
            raise
        return True
