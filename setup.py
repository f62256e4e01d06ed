"""The package's metadata and its C core."""

import platform
import sys
import sysconfig
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

from build_backend import needs_zig

PACKAGE = Path("alfbuf")

EXTRAS = {
    "atari": ["ale-py>=0.11", "lz4>=4.3", "opencv-python-headless>=4.8"],
    "mujoco": ["gymnasium-robotics>=1.4", "mujoco==3.3.7"],
    "cuda": ["cuda-bindings>=12.9"],
    "hdf5": ["h5py>=3.11"],
    "lerobot": ["av>=15", "pillow>=10.1", "pyarrow>=16", "simplejpeg>=1.8", "zstandard>=0.22"],
    "jpeg": ["simplejpeg>=1.8"],
    "lz4": ["lz4>=4.3"],
    "minari": ["minari[hdf5]>=0.5.4", "pillow"],
    "plot": ["matplotlib>=3.8"],
    "png": ["pillow>=10.1"],
    "ray": ["ray>=2.61"],
    "rlds": [
        "google-crc32c>=1.5",
        "pillow>=10.1",
        "protobuf>=5",
        "simplejpeg>=1.8",
        "zstandard>=0.22",
    ],
    "sb3": ["stable-baselines3>=2.7"],
    "tensorboard": ["tensorboard>=2.16"],
    "video": ["av>=15"],
    "zarr": ["imagecodecs>=2024.12.30", "zarr>=3"],
    "zstd": ["zstandard>=0.22"],
}
EXTRAS["dev"] = [
    *(requirement for extra in EXTRAS.values() for requirement in extra),
    "build",
    "furo",
    "hypothesis",
    "import-linter",
    "ml_dtypes",
    "mo-gymnasium",
    "mpe2>=1.2",
    "mypy",
    "myst-parser",
    "nvidia-cuda-nvrtc",
    "omegaconf",
    "psutil",
    "pytest",
    "pytest-timeout",
    "pytest-xdist",
    "ruff",
    "safetensors",
    "scipy",
    "sphinx",
    "tensordict",
    "types-tqdm",
    "ziglang",
]
EXTRAS["bench"] = [
    *EXTRAS["atari"],
    *EXTRAS["jpeg"],
    *EXTRAS["lerobot"],
    *EXTRAS["mujoco"],
    *EXTRAS["plot"],
    *EXTRAS["ray"],
    *EXTRAS["sb3"],
    *EXTRAS["zstd"],
    "cpprb>=11",
    "faster-fifo>=1.5",
    "tianshou>=2",
]


def c_module(name: str) -> Extension:
    """Returns an extension module that is made of all the C files in its package's folder."""
    folder = Path(*name.split(".")[:-1])
    return Extension(
        name,
        sources=sorted(path.as_posix() for path in folder.rglob("*.c")),
        depends=sorted(path.as_posix() for path in PACKAGE.rglob("*.h")),
        extra_compile_args=[
            "-O3",
            "-Wall",
            "-fvisibility=hidden",
            "-fno-trapping-math",  # Without it, loops that compare floats are not vectorised.
            "-ffp-contract=off",  # With it, a seed gives the same batches on every processor.
            # Without these two, an add's speed changes by 5% with where its loops happen to lie.
            "-falign-functions=64",
            "-falign-loops=32",
        ],
    )


def zig_options() -> list[str]:
    """Returns the options with which zig builds a module that this Python can load.

    They name a target, because zig would otherwise build for this machine's exact processor.
    """
    machine = platform.machine().lower()
    machine = {"amd64": "x86_64", "arm64": "aarch64"}.get(machine, machine)
    if sys.platform == "win32":
        machine = "aarch64" if sysconfig.get_platform() == "win-arm64" else "x86_64"
        library = Path(sys.base_prefix, "libs", f"python3{sys.version_info.minor}.lib")
        return [f"--target={machine}-windows-gnu", "-DMS_WIN64", str(library)]
    if sys.platform == "darwin":
        return [f"--target={machine}-macos", "-undefined", "dynamic_lookup"]
    libc, version = platform.libc_ver()
    abi = f"gnu.{version}" if libc == "glibc" else "musl"
    # Debian keeps a part of Python's headers among the system's.
    return [f"--target={machine}-linux-{abi}", "-fPIC", "-idirafter", "/usr/include"]


class BuildWithZig(build_ext):
    """Compiles with zig, which build_backend.py fetches if there is no compiler for GNU C."""

    def build_extension(self, extension: Extension) -> None:
        output = Path(self.get_ext_fullpath(extension.name))
        output.parent.mkdir(parents=True, exist_ok=True)
        compiler = [sys.executable, "-m", "ziglang", "cc"]
        options = ["-shared", "-s", f"-I{sysconfig.get_path('include')}"]
        inputs = [*extension.extra_compile_args, *extension.sources, *zig_options()]
        self.spawn([*compiler, *options, *inputs, "-o", str(output)])


setup(
    name="alfbuf",
    version="0.2.0",
    description="Reinforcement-learning experience for PyTorch: fast, shared, saved with the model",
    long_description=Path("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    python_requires=">=3.11",
    packages=[*find_packages(include=["alfbuf*"]), "alfbuf.configs"],
    package_dir={"alfbuf": "alfbuf", "alfbuf.configs": "configs"},
    package_data={
        "alfbuf": [
            "py.typed",
            "engine/native/*.pyi",
            "system/*.pyi",
            "engine/cuda/*.cuh",
        ],
        "alfbuf.configs": ["*.gin"],
    },
    install_requires=[
        "absl-py>=2",
        "cloudpickle>=2",
        "gin-config==0.5.0",  # alfbuf/experiments/gin_internals.py uses its private names.
        "gymnasium>=1.1",
        "numpy>=1.26",
        "optree>=0.13",
        "torch>=2.7",
        "tqdm>=4.66",
        "typing-extensions>=4.10",
    ],
    extras_require=EXTRAS,
    entry_points={"console_scripts": ["alfbuf = alfbuf.cli:main"]},
    cmdclass={"build_ext": BuildWithZig} if needs_zig() else {},
    ext_modules=[c_module("alfbuf.system._native"), c_module("alfbuf.engine.native._host")],
)
