"""Makes Linux look like macOS or Windows.

The kernel refuses Linux's own calls to everyone. Only alfbuf's modules see the other system's
standard library and NumPy, and miss /proc, so that torch and the tests themselves still run.
"""

import builtins
import errno
import importlib.machinery
import os
import re
import sys
import types

from tests.platforms import kernel

# For each module, a pattern of the names that it lacks there.
LACKS = {
    "macos": {
        "os": r"memfd_.*|posix_fa.*|sched_(?!yield).*|fdatasync|pidfd_.*|eventfd.*|pipe2|waitid",
        "mmap": r"MADV_(NO)?HUGEPAGE|MAP_POPULATE",
        "select": r"epoll.*",
        "signal": r"sigwaitinfo|sigtimedwait|pidfd_.*",
        "socket": r"MSG_NOSIGNAL|SO_PEERCRED",
    },
    "windows": {
        "os": r"memfd_.*|posix_.*|sched_.*|fdatasync|pidfd_.*|eventfd.*|pipe2|wait(id|3|4)|fork.*"
        r"|register_at_fork|get[ue]+id|[sg]etp?[gs]id|killpg|p(read|write)v?|sysconf|f?statvfs"
        r"|lockf|nice|uname|fch(mod|own)|O_(NONBLOCK|NOFOLLOW|CLOEXEC|DIRECTORY)",
        "mmap": r"MADV_.*|MAP_.*|PROT_.*",
        "select": r"e?poll.*",
        "signal": r"SIG(?!INT|TERM|ABRT|FPE|ILL|SEGV|_DFL|_IGN).*"
        r"|pthread_.*|sig(?!nal).*|alarm|pause",
        "socket": r"MSG_NOSIGNAL|AF_UNIX|SCM_.*",
        "time": r"clock_.*|CLOCK_.*",
        "multiprocessing.reduction": r"DupFd|sendfds|recvfds",
    },
}
POSIX_MODULES = {"fcntl", "resource", "termios", "pwd", "_posixshmem"}
LINUX_FUNCTIONS = (
    r"memfd_create|syscall|prctl|sem_(init|\w+wait)|pthread_mutex\w*(robust|consistent|timedlock)"
)


class View(types.ModuleType):
    """A module without the names that match `lacks`, and with `changes`."""

    def __init__(self, name, lacks=None, **changes):
        super().__init__(name)
        self._real = importlib.import_module(name)
        self._lacks = lacks
        vars(self).update(changes)

    def __reduce__(self):
        return importlib.import_module, (self.__name__,)

    def __getattr__(self, name):
        if self._lacks and re.fullmatch(self._lacks, name):
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        return getattr(self._real, name)


def start(system):
    kernel.remove_linux_calls()
    views = {name: View(name, lacks) for name, lacks in LACKS[system].items()}
    views["sys"] = View("sys", platform={"macos": "darwin", "windows": "win32"}[system])
    views["platform"] = View("platform", libc_ver=lambda: ("", ""))
    views["ctypes"] = View("ctypes", **{kind: _library(kind, system) for kind in ("CDLL", "PyDLL")})
    methods = ["spawn", "fork", "forkserver"] if system == "macos" else ["spawn"]
    views["multiprocessing"] = View("multiprocessing", get_all_start_methods=methods.copy)
    if system == "windows":
        from tests.platforms import narrow_numpy, windows

        views["multiprocessing"].reduction = views["multiprocessing.reduction"]
        views["numpy"] = View("numpy", **narrow_numpy.CHANGES)
        views |= dict.fromkeys(POSIX_MODULES) | windows.MODULES
        vars(views["os"]).update(windows.OS)
        sys.addaudithook(windows.refuse_what_windows_does)
    sys.addaudithook(_hide_proc)
    _show_to_alfbuf(views)


def is_called_by_alfbuf():
    """For an audit hook: whether the nearest caller outside the standard library is alfbuf."""
    frame = sys._getframe(2)
    while frame and frame.f_globals.get("__name__", "").split(".")[0] in sys.stdlib_module_names:
        frame = frame.f_back
    return bool(frame) and frame.f_globals.get("__name__", "").startswith("alfbuf.")


def _hide_proc(event, arguments):
    is_special = event == "open" and str(arguments[0]).startswith(("/proc/", "/sys/"))
    if is_special and is_called_by_alfbuf():
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), arguments[0])


def _library(kind, system):
    import ctypes

    class Library(getattr(ctypes, kind)):
        def __init__(self, name, **options):
            if name is None and system == "windows":
                raise TypeError("Windows has no library without a name")
            super().__init__(name, **options)

        def __getitem__(self, name):
            if re.fullmatch(LINUX_FUNCTIONS, name):
                raise AttributeError(f"symbol not found: {name}")
            return super().__getitem__(name)

    return Library


def _show_to_alfbuf(views):
    def import_view(name, globals=None, locals=None, fromlist=(), level=0):
        wanted = name if fromlist else name.partition(".")[0]
        if wanted in views and views[wanted] is None:
            raise ModuleNotFoundError(f"No module named {wanted!r}")
        if name in views:
            return views[wanted]
        found = __import__(name, globals, locals, fromlist, level)
        return views.get(wanted, found)

    loader = importlib.machinery.SourceFileLoader
    own_builtins = vars(builtins) | {"__import__": import_view}
    execute = loader.exec_module

    def exec_module(self, module):
        if module.__name__.startswith("alfbuf."):
            module.__builtins__ = own_builtins
        execute(self, module)

    loader.exec_module = exec_module
