"""Builds the native core. Everything else is in pyproject.toml."""

import os
from pathlib import Path

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup

LEDGER = Path("ipcmem/ledger")


def extension(module: str) -> Extension:
    return Extension(
        module,
        [module.replace(".", "/") + ".pyx"],
        depends=[str(header) for header in LEDGER.glob("*.h")],
        include_dirs=[str(LEDGER), numpy.get_include()],
        define_macros=[("NPY_NO_DEPRECATED_API", "NPY_2_0_API_VERSION")],
        extra_compile_args=[
            *([] if "CFLAGS" in os.environ else ["-O2", "-g0"]),
            "-fno-plt",
            "-Werror=implicit-function-declaration",
        ],
        libraries=["dl", "pthread"],
    )


setup(
    ext_modules=cythonize(
        [extension(name) for name in ("ipcmem.client.native", "ipcmem.server.keeper", "ipcmem.interop.capsule")],
        build_dir="build/cython",
        compiler_directives={"language_level": 3, "auto_pickle": False, "cdivision": True},
    ),
    options={"build_ext": {"parallel": 3}},
)
