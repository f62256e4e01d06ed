"""Frees the locks of NumPy's and torch's global generators in a forked child.

A lock that another thread holds during a fork stays held in the child, where that thread does not
exist. An actor or an env's worker would then hang as soon as it seeds the generator. A child that
finds the locks free is left as it is.
"""

import ctypes
import os
import platform

import torch
from numpy.random import mtrand

# In c10::GeneratorImpl the mutex is the first member, after a vtable and the reference counts.
_MUTEX_OFFSET = 16


class _Mutex(ctypes.Structure):
    """The start of glibc's ``pthread_mutex_t`` on a 64-bit machine."""

    _fields_ = [(name, ctypes.c_int) for name in ("lock", "count", "owner", "users", "kind")]


def free_generators_after_forks() -> None:
    """Applies to every later fork of this process. torch's lock is freed only with glibc."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_free_numpys_generator)
    if platform.libc_ver()[0] == "glibc" and ctypes.sizeof(ctypes.c_void_p) == 8:
        os.register_at_fork(after_in_child=_free_torchs_generator)


def _free_numpys_generator() -> None:
    bits = mtrand.get_bit_generator()
    if bits.lock.acquire(blocking=False):
        bits.lock.release()
    else:
        mtrand.set_bit_generator(type(bits)())


def _free_torchs_generator() -> None:
    # torch has no call that takes this mutex for a fork, or that replaces the generator.
    address = torch.default_generator._cdata  # type: ignore[attr-defined]
    mutex = _Mutex.from_address(address + _MUTEX_OFFSET)
    # Should torch move the mutex, these bytes will not look like a held one, and stay untouched.
    if mutex.lock in (1, 2) and mutex.users in (0, 1) and mutex.count == mutex.kind == 0:
        mutex.lock = mutex.owner = mutex.users = 0
