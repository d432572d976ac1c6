"""Builds the extension modules. The kernels are built for each instruction set and precision."""

from __future__ import annotations

import os
import re
import sysconfig
import tempfile
from glob import glob
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError, LinkError

GENERATED = Path("build/generated")
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl"]
# Name: the vector's bytes, and the flags that it needs.
INSTRUCTION_SETS: dict[str, tuple[int, list[str]]] = {"baseline": (16, [])}
if sysconfig.get_platform().endswith("x86_64"):
    INSTRUCTION_SETS.update(avx2=(32, AVX2), avx512=(64, AVX512))
# The kernels fuse only where they say so, and their compensated sums need every rounding kept.
KERNEL_FLAGS = ["-O3", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math", "-fno-wrapv"]
# GCC must unroll the loops over the vectors in flight, even for the longest formula. Clang does.
KERNEL_FLAGS += ["--param=max-completely-peeled-insns=600", "-Wno-unused-command-line-argument"]
# What must be inlined, as Cython spells it. Elsewhere the compiler's own choice builds sooner.
FORCED_INLINE = [
    # Formulas reach the innermost loops as constant function pointers.
    *("kernels_8formulas", "kernels_5loops", "kernels_6vector"),
    # A C function's operation is a constant, and so most of its checks fold away.
    *("operations", "lowering", "host_13from_pointers", "cpu"),
    # A short call passes through these many times.
    *("kernels_2io_10conversion_block_at", "kernels_6tiling_5tasks"),
]
DIRECTIVES = {"language_level": 3, "boundscheck": False, "cdivision": True, "auto_pickle": False}


def chosen_instruction_sets() -> dict[str, tuple[int, list[str]]]:
    chosen = os.environ.get("CYLOSS_INSTRUCTION_SETS", "").replace(",", " ").split()
    for name in chosen:
        if name not in INSTRUCTION_SETS:
            known = ", ".join(INSTRUCTION_SETS)
            raise SystemExit(f"CYLOSS_INSTRUCTION_SETS names {name!r}; expected some of {known}")
    return {name: INSTRUCTION_SETS[name] for name in chosen or INSTRUCTION_SETS}


def translate(name: str) -> Extension:
    extension = Extension(
        name,
        [name.replace(".", "/") + ".pyx"],
        include_dirs=["cyloss"],
        depends=["cyloss/_host/platform.h"],
        extra_compile_args=["-O2", "-g0"],
    )
    (extension,) = cythonize(extension, build_dir=str(GENERATED), compiler_directives=DIRECTIVES)
    settle_inlining(Path(extension.sources[0]))
    return extension


def settle_inlining(source: Path) -> None:
    """Cython marks every body in a .pxd as inline, and has no way to say which must be."""
    text = source.read_text("utf-8")
    hint = r"static CYTHON_INLINE(?= [^(]*_6cyloss_\d+_({}))"
    always = "static inline __attribute__((always_inline))"
    settled = re.sub(hint.format("|".join(FORCED_INLINE)), always, text)
    settled = re.sub(hint.format(r"\w+"), "static CYTHON_UNUSED", settled)
    assert always in settled, "Cython's names have changed; mend FORCED_INLINE"
    if settled != text:
        source.write_text(settled, "utf-8")


def kernel_variants(instruction_sets: dict[str, tuple[int, list[str]]]) -> list[Extension]:
    """Cython runs once. Each variant includes its output under a module name of its own."""
    source = Path(translate("cyloss._kernels.kernels").sources[0])
    variants = []
    for level, (vector_bytes, flags) in instruction_sets.items():
        for real_bytes in (4, 8):
            name = f"{level}_f{8 * real_bytes}"
            wrapper = source.with_name(f"{name}.c")
            if not wrapper.exists():
                wrapper.write_text(f'#define PyInit_kernels PyInit_{name}\n#include "kernels.c"\n')
            variants.append(
                Extension(
                    f"cyloss._kernels.{name}",
                    [str(wrapper)],
                    depends=[str(source), "setup.py", *glob("cyloss/_*/*.h")],
                    include_dirs=["cyloss", "cyloss/_kernels"],
                    define_macros=[
                        ("CYLOSS_VECTOR_BYTES", str(vector_bytes)),
                        ("CYLOSS_REAL_BYTES", str(real_bytes)),
                    ],
                    extra_compile_args=[*KERNEL_FLAGS, "-g0", *flags],
                )
            )
    return variants


class BuildWithOpenMP(build_ext):
    """Uses OpenMP where the compiler has it; without, `prange` is a plain loop."""

    def build_extensions(self) -> None:
        if self.has_openmp():
            threaded = self.ext_map["cyloss._cpu"]
            threaded.extra_compile_args.append("-fopenmp")
            threaded.extra_link_args.append("-fopenmp")
        else:
            self.warn("this compiler has no OpenMP, so cyloss will use one thread")
        super().build_extensions()

    def has_openmp(self) -> bool:
        with tempfile.TemporaryDirectory() as folder:
            probe = Path(folder, "probe.c")
            probe.write_text("#include <omp.h>\nint probe(void) { return omp_get_max_threads(); }")
            try:
                objects = self.compiler.compile([str(probe)], folder, extra_postargs=["-fopenmp"])
                self.compiler.link_shared_object(
                    objects, "probe.so", folder, extra_postargs=["-fopenmp"]
                )
            except (CompileError, LinkError):
                return False
        return True


if __name__ == "__main__":
    setup(
        ext_modules=[
            *kernel_variants(chosen_instruction_sets()),
            translate("cyloss._cpu"),
            translate("cyloss._plan"),
            translate("cyloss._view"),
        ],
        cmdclass={"build_ext": BuildWithOpenMP},
        options={"build_ext": {"parallel": os.cpu_count()}},
    )
