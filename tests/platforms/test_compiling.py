"""The C compiles, with no warning, against the system headers of each platform that has wheels."""

import runpy
import shutil
import subprocess
import sys
import sysconfig

import pytest
import setuptools

from tests.platforms.commands import ROOT

# Stands in for the pyconfig.h of a Python that was built for Windows.
WINDOWS_CONFIG = """
#define MS_WINDOWS
#define NT_THREADS
#define HAVE_DECLSPEC_DLL
#define Py_ENABLE_SHARED
#define HAVE_ERRNO_H
#define HAVE_STDDEF_H
#define HAVE_PY_SSIZE_T
#define SIZEOF_LONG 4
#define SIZEOF_LONG_LONG 8
#define SIZEOF_WCHAR_T 2
#define SIZEOF_VOID_P 8
#define SIZEOF_SIZE_T 8
typedef long long Py_ssize_t;
"""

# The first bytes of an object file: Mach-O, COFF for x86-64, and ELF.
TARGETS = {
    "aarch64-macos": b"\xcf\xfa\xed\xfe",
    "x86_64-windows-gnu": b"\x64\x86",
    "aarch64-linux-gnu": b"\x7fELF",
    "aarch64-linux-musl": b"\x7fELF",
}


@pytest.fixture
def extensions(monkeypatch):
    arguments = {}
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr(setuptools, "setup", arguments.update)
    runpy.run_path("setup.py")
    return arguments["ext_modules"]


@pytest.mark.parametrize("target", TARGETS)
def test_the_c_compiles(target, extensions, tmp_path):
    """Without optimising or linking, which would take minutes."""
    headers = shutil.copytree(sysconfig.get_path("include"), tmp_path / "include")
    if "windows" in target:
        (headers / "pyconfig.h").write_text(WINDOWS_CONFIG)
    compiler = [sys.executable, "-m", "ziglang", "cc", f"--target={target}", "-isystem", headers]
    options = [
        *extensions[0].extra_compile_args,
        "-O0",
        "-g0",
        "-fno-sanitize=all",
        "-Werror",
        "-c",
    ]
    options.append("-Wno-unused-command-line-argument")  # of those that zig adds
    for source in [source for extension in extensions for source in extension.sources]:
        output = tmp_path / "object"
        output.unlink(missing_ok=True)
        subprocess.run([*compiler, *options, source, "-o", output], check=True)
        assert output.read_bytes().startswith(TARGETS[target])
