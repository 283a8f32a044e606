"""Builds the native modules, one for each .pyx file. Everything else is in pyproject.toml."""

import os
from pathlib import Path

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

LEDGER = Path("ipcmem/ledger")
CORES = len(os.sched_getaffinity(0))


def extension(source: Path) -> Extension:
    return Extension(
        ".".join(source.with_suffix("").parts),
        [str(source)],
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


class Build(build_ext):
    """Translates only when it compiles, which an sdist does not."""

    def run(self) -> None:
        directives = {"language_level": 3, "auto_pickle": False, "cdivision": True, "binding": False}
        translated = cythonize(
            self.extensions, build_dir="build/cython", nthreads=CORES, compiler_directives=directives
        )
        for module, result in zip(self.extensions, translated, strict=True):
            module.sources, module.depends = result.sources, result.depends
        super().run()


if __name__ == "__main__":  # Cython's workers may import this file
    setup(
        ext_modules=[extension(source) for source in sorted(Path("ipcmem").rglob("*.pyx"))],
        cmdclass={"build_ext": Build},
        options={"build_ext": {"parallel": CORES}},
    )
