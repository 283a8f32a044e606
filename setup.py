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
        [extension(".".join(path.with_suffix("").parts)) for path in sorted(Path("ipcmem").rglob("*.pyx"))],
        build_dir="build/cython",
        compiler_directives={"language_level": 3, "auto_pickle": False, "cdivision": True},
    ),
    options={"build_ext": {"parallel": 3}},
)
