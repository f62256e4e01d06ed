"""Takes Linux's own system calls from this process and its children, with a seccomp filter."""

import ctypes
import errno
import platform
import struct

# memfd_create, set_robust_list, sched_setaffinity and pidfd_open; and then futex.
NUMBERS = {"x86_64": ([319, 273, 203, 434], 202), "aarch64": ([279, 99, 122, 434], 98)}

_LOAD = 0x20
_IF_EQUAL = 0x15
_RETURN = 0x06
_ALLOW = 0x7FFF0000
_REFUSE = 0x00050000 | errno.ENOSYS
_NUMBER_AT = 0
_SECOND_ARGUMENT_AT = 24
_FUTEX_WAIT = 0
_SET_NO_NEW_PRIVS = 38
_SET_SECCOMP = 22
_FILTER = 2


def remove_linux_calls():
    """Of the futex, only the plain wait on shared memory goes: glibc's threads need the rest."""
    numbers, futex = NUMBERS[platform.machine()]
    steps = [(_LOAD, 0, 0, _NUMBER_AT)]
    for number in numbers:
        steps += [(_IF_EQUAL, 0, 1, number), (_RETURN, 0, 0, _REFUSE)]
    steps += [(_IF_EQUAL, 0, 3, futex), (_LOAD, 0, 0, _SECOND_ARGUMENT_AT)]
    steps += [(_IF_EQUAL, 0, 1, _FUTEX_WAIT), (_RETURN, 0, 0, _REFUSE), (_RETURN, 0, 0, _ALLOW)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    prctl = ctypes.CDLL(None, use_errno=True).prctl
    word = ctypes.c_ulong
    if prctl(_SET_NO_NEW_PRIVS, word(1), word(0), word(0), word(0)) or prctl(
        _SET_SECCOMP, word(_FILTER), program
    ):
        raise OSError(ctypes.get_errno(), "cannot install a seccomp filter")
