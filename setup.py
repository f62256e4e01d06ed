"""The package's metadata and its optional C core."""

from pathlib import Path

from setuptools import Extension, find_packages, setup

PACKAGE = Path("alfbuf")

EXTRAS = {
    "atari": ["ale-py>=0.11", "opencv-python-headless>=4.8"],
    "mujoco": ["gymnasium-robotics>=1.4", "mujoco==3.3.7"],
    "hdf5": ["h5py>=3.11"],
    "lerobot": ["av>=14", "pillow", "pyarrow>=16"],
    "minari": ["minari[hdf5]>=0.5.4", "pillow"],
    "plot": ["matplotlib>=3.8"],
    "ray": ["ray>=2.50"],
    "sb3": ["stable-baselines3>=2.7"],
    "tensorboard": ["tensorboard>=2.16"],
    "video": ["av>=14"],
    "zarr": ["imagecodecs>=2024.12.30", "zarr>=3"],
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
]
EXTRAS["bench"] = [
    *EXTRAS["atari"],
    *EXTRAS["mujoco"],
    *EXTRAS["plot"],
    *EXTRAS["ray"],
    *EXTRAS["sb3"],
    "cpprb>=11",
    "faster-fifo>=1.5",
    "tianshou>=2",
]

setup(
    name="alfbuf",
    version="0.1.0",
    description="Reinforcement-learning experience for PyTorch: fast, shared, saved with the model",
    long_description=Path("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    python_requires=">=3.11",
    packages=[*find_packages(include=["alfbuf*"]), "alfbuf.configs"],
    package_dir={"alfbuf": "alfbuf", "alfbuf.configs": "configs"},
    package_data={"alfbuf": ["py.typed", "engine/native/*.pyi"], "alfbuf.configs": ["*.gin"]},
    install_requires=[
        "absl-py>=2",
        "cloudpickle>=2",
        "gin-config>=0.5",
        "gymnasium>=1.1",
        "numpy>=1.26",
        "optree>=0.13",
        "torch>=2.7",
        "tqdm>=4.66",
    ],
    extras_require=EXTRAS,
    entry_points={"console_scripts": ["alfbuf = alfbuf.experiments.cli:main"]},
    ext_modules=[
        Extension(
            "alfbuf.engine.native._host",
            sources=sorted(path.as_posix() for path in PACKAGE.rglob("*.c")),
            depends=sorted(path.as_posix() for path in PACKAGE.rglob("*.h")),
            extra_compile_args=[
                *("-O3", "-Wall", "-fvisibility=hidden"),
                "-fno-trapping-math",  # or loops that compare floats are not vectorised
                "-ffp-contract=off",  # so that a seed gives the same batches on every processor
            ],
            # Where it cannot be built, the array engine serves.
            optional=True,
        )
    ],
)
