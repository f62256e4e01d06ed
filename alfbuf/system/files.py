"""Locking, mapping and syncing files. posix_files.py and windows_files.py offer the same names."""

import sys

if sys.platform == "win32":
    from alfbuf.system.windows_files import *  # noqa: F403
else:
    from alfbuf.system.posix_files import *  # noqa: F403
