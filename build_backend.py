"""setuptools' build backend, which also fetches a C compiler on a machine that has none."""

import os
import shlex
import subprocess
import sys
import sysconfig
from typing import Any

from setuptools import build_meta
from setuptools.build_meta import *  # noqa: F403

ZIG = "ziglang>=0.17"


def needs_zig() -> bool:
    """Whether the compiler that setuptools would call is missing. One that CC names is trusted."""
    if sys.platform == "win32":  # the C is GNU C, which Microsoft's compiler does not take
        return True
    if os.environ.get("CC"):
        return False
    # It is run, since macOS has a program of that name even where no compiler is installed.
    command = [*shlex.split(sysconfig.get_config_var("CC")), "--version"]
    try:
        return subprocess.run(command, capture_output=True).returncode != 0
    except OSError:
        return True


def _compiler_to_fetch() -> list[str]:
    return [ZIG] if needs_zig() else []


def get_requires_for_build_wheel(config_settings: dict[str, Any] | None = None) -> list[str]:
    return build_meta.get_requires_for_build_wheel(config_settings) + _compiler_to_fetch()


def get_requires_for_build_editable(config_settings: dict[str, Any] | None = None) -> list[str]:
    return build_meta.get_requires_for_build_editable(config_settings) + _compiler_to_fetch()
