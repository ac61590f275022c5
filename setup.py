"""Builds the kernel. Everything else is declared in pyproject.toml."""

from pathlib import Path

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup

KERNEL = Path("mmreplay/kernel")

extension = Extension(
    "mmreplay.kernel._core",
    sources=[str(KERNEL / "binding/_core.pyx"), *sorted(map(str, KERNEL.glob("src/*/*.c")))],
    depends=sorted(map(str, KERNEL.glob("src/*/*.h"))),
    include_dirs=[str(KERNEL / "src"), numpy.get_include()],
    define_macros=[("NPY_NO_DEPRECATED_API", "NPY_1_7_API_VERSION")],
    extra_compile_args=["-std=c11", "-O3", "-g0", "-fvisibility=hidden", "-ffp-contract=off"],
)

setup(
    ext_modules=cythonize(
        [extension], build_dir="build/cython", include_path=[str(KERNEL / "binding")]
    )
)
