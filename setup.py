"""Builds the native CPU kernels. If that fails, the package installs without them."""

import os
import platform
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import BaseError, CCompilerError

NATIVE = Path("splitflash/kernels/cpu/native")

FLAGS = [
    "-std=c++17",
    "-O3",
    "-g0",
    "-pthread",
    "-fvisibility=hidden",
    "-fno-math-errno",
    # Batch invariance needs the same rounding on every path, so only the kernels themselves may
    # fuse a multiplication with an addition.
    "-ffp-contract=off",
    # Scratch memory holds one type after another, which strict aliasing would forbid.
    "-fno-strict-aliasing",
]

AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
# The extension holds the kernels once for each instruction-set level, and picks one at start-up.
FLAGS_BY_LEVEL: dict[str, list[str]] = {"plain": []}
if platform.machine() == "x86_64":
    FLAGS_BY_LEVEL |= {"avx2": AVX2, "avx512": AVX512, "avx512_bf16": [*AVX512, "-mavx512bf16"]}


class BuildKernels(build_ext):
    """Compiles the levels in parallel, and links them into the one extension module."""

    def build_extension(self, ext: Extension) -> None:
        try:
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                ext.extra_objects = list(pool.map(self.compile_level, FLAGS_BY_LEVEL))
            super().build_extension(ext)
        except (BaseError, CCompilerError, OSError) as error:
            warn_on_terminal(
                f"splitflash: installing WITHOUT native kernels, so CPUs will be slow ({error}). "
                "Install a C++17 compiler and Python's headers, and then splitflash again."
            )

    def compile_level(self, level: str) -> str:
        """Compile level.cpp with one level's flags, and return the object file's path."""
        (object_file,) = self.compiler.compile(
            [str(NATIVE / "level.cpp")],
            output_dir=str(Path(self.build_temp, level)),
            macros=[("LEVEL", level)],
            extra_postargs=FLAGS + FLAGS_BY_LEVEL[level],
        )
        return object_file

    def copy_file(self, infile: str, outfile: str, *_: object, **__: object) -> tuple[str, bool]:
        """Replace an in-place build by renaming, since a running server may have it mapped."""
        Path(shutil.copy(infile, f"{outfile}.new")).replace(outfile)
        return outfile, True


def warn_on_terminal(message: str) -> None:
    print(message, file=sys.stderr)
    # pip hides the output of a build that succeeds, unless it runs with -v.
    if not sys.stderr.isatty():
        try:
            with Path("/dev/tty").open("w") as terminal:
                print(f"\n{message}", file=terminal)
        except OSError:
            pass


setup(
    ext_modules=[
        Extension(
            "splitflash.kernels.cpu._native",
            sources=[str(NATIVE / "module.cpp"), str(NATIVE / "pool.cpp")],
            depends=sorted(str(path) for path in NATIVE.iterdir()),
            define_macros=[("Py_LIMITED_API", "0x030B0000")],
            extra_compile_args=FLAGS,
            extra_link_args=["-pthread"],
            py_limited_api=True,
            optional=True,
        )
    ],
    cmdclass={"build_ext": BuildKernels},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
