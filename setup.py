"""Builds the extension modules. The kernels are built for each instruction set and precision."""

from __future__ import annotations

import os
import re
import runpy
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from glob import glob
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError, LinkError, PlatformError

GENERATED = Path("build/generated")
C_FUNCTIONS = runpy.run_path(str(Path(__file__).parent / "cyloss/_host/c_functions.py"))
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl"]
# Name: the vector's bytes, and the flags that it needs.
INSTRUCTION_SETS = {"baseline": (16, []), "avx2": (32, AVX2), "avx512": (64, AVX512)}
# The kernels fuse only where they say so, and their compensated sums need every rounding kept.
KERNEL_FLAGS = ["-O3", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math", "-fno-wrapv"]
# GCC must unroll the loops over the vectors in flight, even for the longest formula. Clang does.
KERNEL_FLAGS += ["--param=max-completely-peeled-insns=600", "-Wno-unused-command-line-argument"]
# These let the linker drop the module's own set-up, when the same objects go into libcyloss.
SEPARABLE = ["-ffunction-sections", "-fdata-sections"]
# The modules and functions that must be inlined. Elsewhere the compiler's choice builds sooner.
FORCED_INLINE = [
    # Formulas reach the innermost loops as constant function pointers.
    *("cyloss._kernels.formulas", "cyloss._kernels.loops", "cyloss._kernels.vector"),
    # A C function's operation is a constant, and so most of its checks fold away.
    *("cyloss._core.operations", "cyloss._core.lowering", "cyloss._host.from_pointers"),
    "cyloss._cpu",
    # A short call passes through these many times.
    *("cyloss._kernels.io.conversion:block_at", "cyloss._kernels.tiling.tasks"),
]
ALWAYS_INLINE = "static inline __attribute__((always_inline))"
DIRECTIVES = {
    "language_level": 3,
    "boundscheck": False,
    "cdivision": True,
    "auto_pickle": False,
    "freethreading_compatible": True,
}
# One build of the kernels, with its own names for the module and for its entry point.
VARIANT = """\
#define PyInit_kernels PyInit_{name}
#define cyloss_kernels cyloss_kernels_{name}
#include "kernels.c"
"""
UNSUPPORTED_COMPILER = (
    "cyloss needs GCC or Clang, for their vector types; MSVC cannot build it. "
    "On Windows, install MinGW-w64 and put its gcc on PATH. See docs/platforms.md"
)


def chosen_instruction_sets() -> dict[str, tuple[int, list[str]]]:
    chosen = os.environ.get("CYLOSS_INSTRUCTION_SETS", "").replace(",", " ").split()
    for name in chosen:
        if name not in INSTRUCTION_SETS:
            known = ", ".join(INSTRUCTION_SETS)
            raise SystemExit(f"CYLOSS_INSTRUCTION_SETS names {name!r}; expected some of {known}")
    return {name: INSTRUCTION_SETS[name] for name in chosen or INSTRUCTION_SETS}


def translate(name: str, *, inlines_own: bool = False) -> Extension:
    """Runs Cython on a module, and returns the extension that compiles its C.

    `inlines_own` forces the module's own inline functions to be inlined, as well as FORCED_INLINE.
    """
    extension = Extension(
        name,
        [name.replace(".", "/") + ".pyx"],
        include_dirs=["cyloss"],
        depends=glob("cyloss/_core/*.h"),
        extra_compile_args=["-O2", "-g0"],
    )
    (extension,) = cythonize(
        extension,
        build_dir=str(GENERATED),
        include_path=[".", str(GENERATED)],
        compiler_directives=DIRECTIVES,
        cache=os.environ.get("CYTHON_CACHE_DIR"),  # lets several builds share one translation
    )
    force_inlining(Path(extension.sources[0]), [*FORCED_INLINE, *[name] * inlines_own])
    return extension


def declaring(name: str) -> str:
    """A pattern that looks ahead to a declaration in C of an entry of FORCED_INLINE."""
    module, _, function = name.partition(":")
    mangled = "".join(f"{len(part)}{part}_" for part in module.split("."))
    return rf"(?= [^(]*_{mangled}{function})"


def force_inlining(source: Path, names: list[str]) -> None:
    """Rewrites Cython's C so that what `names` lists is inlined, and the rest is not even hinted.

    Cython marks every function in a .pxd as inline, and has no way to say which must be.
    """
    text = source.read_text("utf-8")
    forced = "|".join(map(declaring, names))
    edited = re.sub(f"static CYTHON_INLINE(?:{forced})", ALWAYS_INLINE, text)
    edited = re.sub(
        r"static CYTHON_INLINE(?= [^(]*_6cyloss_)", "static __attribute__((unused))", edited
    )
    if edited != text:
        source.write_text(edited, "utf-8")


def write_c_functions() -> None:
    C_FUNCTIONS["write_sources"](Path("cyloss"), GENERATED)


def extensions(instruction_sets: dict[str, tuple[int, list[str]]]) -> list[Extension]:
    """Every extension module, with its C written."""
    write_c_functions()
    paths = sorted({*Path("cyloss").rglob("*.pyx")} - {Path("cyloss/_kernels/kernels.pyx")})
    modules = [translate(".".join(path.with_suffix("").parts)) for path in paths]
    found = [*kernel_variants(instruction_sets), *modules]
    sources = GENERATED / "cyloss/_cpu.c", GENERATED / "cyloss/_kernels/kernels.c"
    text = "".join(source.read_text("utf-8") for source in sources)
    for name in FORCED_INLINE:
        if not re.search(re.escape(ALWAYS_INLINE) + declaring(name), text):
            raise SystemExit(f"FORCED_INLINE in setup.py names {name}, but the C has no such name")
    return found


def kernel_variants(instruction_sets: dict[str, tuple[int, list[str]]]) -> list[Extension]:
    """The kernels' extensions. Cython runs once, and each includes its C under another name."""
    source = Path(translate("cyloss._kernels.kernels").sources[0])
    variants = []
    for level, (vector_bytes, flags) in instruction_sets.items():
        for real_bytes in (4, 8):
            name = f"{level}_f{8 * real_bytes}"
            wrapper = source.with_name(f"{name}.c")
            C_FUNCTIONS["write_if_changed"](wrapper, VARIANT.format(name=name))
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
                    extra_compile_args=[*KERNEL_FLAGS, *SEPARABLE, "-g0", *flags],
                )
            )
    return variants


def openmp_spellings() -> Iterator[tuple[list[str], list[str]]]:
    """The ways to ask a compiler for OpenMP: each is its flags to compile, and to link."""
    yield ["-fopenmp"], ["-fopenmp"]
    # Apple's clang knows the pragmas, but has no runtime. Homebrew keeps one off the search paths.
    for brew in filter(None, [os.environ.get("HOMEBREW_PREFIX"), "/opt/homebrew", "/usr/local"]):
        libomp = f"{brew}/opt/libomp"
        yield ["-Xpreprocessor", "-fopenmp", f"-I{libomp}/include"], [f"-L{libomp}/lib", "-lomp"]


class BuildForCompiler(build_ext):
    """Adapts the extensions to the compiler's target, which the platform's name may not tell."""

    threaded = "cyloss._cpu"  # the extension that holds the parallel loop

    def build_extensions(self) -> None:
        if not self.defines("__GNUC__"):
            raise PlatformError(UNSUPPORTED_COMPILER)
        if not self.defines("__x86_64__"):
            self.drop_x86_kernels()
        if self.defines("_WIN64"):
            self.adapt_to_mingw()
        self.add_openmp()
        for extension in self.extensions:
            # Overrides any -Ofast, which links in code that changes the host's floating-point mode.
            extension.extra_link_args.append("-O2")
        super().build_extensions()

    def defines(self, macro: str) -> bool:
        """Whether the compiler defines a macro for each target: macOS may build two at once."""
        if self.compiler.compiler_type == "msvc":
            return False
        command = [*self.compiler.compiler_so, "-fsyntax-only", "-xc", "-"]
        probe = f"#ifndef {macro}\n#error\n#endif\nint probe;\n"
        return subprocess.run(command, input=probe.encode(), capture_output=True).returncode == 0

    def drop_x86_kernels(self) -> None:
        self.extensions[:] = [each for each in self.extensions if ".avx" not in each.name]
        if not any(".baseline" in each.name for each in self.extensions):
            raise PlatformError(
                "CYLOSS_INSTRUCTION_SETS must name baseline, for this build is not for x86-64 alone"
            )

    def adapt_to_mingw(self) -> None:
        for extension in self.extensions:
            extension.define_macros.append(("MS_WIN64", ""))  # Python.h sets it for MSVC only
            # Python does not look on PATH for DLLs, so each module holds its runtime libraries.
            extension.extra_link_args += ["-static", "-pthread", "-Wl,--wrap=pthread_key_delete"]
            if ".avx" in extension.name and not self.defines("__clang__"):
                # GCC aligns the stack to 16 bytes there, yet spills as if it were 32 or 64.
                extension.extra_compile_args.append("-Wa,-muse-unaligned-vector-move")

    def add_openmp(self) -> None:
        """Adds the flags for OpenMP, if the compiler has it. Otherwise `prange` is a plain loop."""
        for compile_flags, link_flags in openmp_spellings():
            if self.builds_openmp(compile_flags, link_flags):
                self.ext_map[self.threaded].extra_compile_args += compile_flags
                self.ext_map[self.threaded].extra_link_args += link_flags
                return
        self.warn(
            "this compiler has no OpenMP, so cyloss will use one thread. "
            "On macOS, run `brew install libomp` and build again"
        )

    def builds_openmp(self, compile_flags: list[str], link_flags: list[str]) -> bool:
        with tempfile.TemporaryDirectory() as folder:
            probe = Path(folder, "probe.c")
            probe.write_text("#include <omp.h>\nint probe(void) { return omp_get_max_threads(); }")
            try:
                objects = self.compiler.compile([str(probe)], folder, extra_postargs=compile_flags)
                self.compiler.link_shared_object(
                    objects, "probe.so", folder, extra_postargs=link_flags
                )
            except (CompileError, LinkError):
                return False
        return True


if __name__ == "__main__":
    compiler = "mingw32" if os.name == "nt" and shutil.which(os.environ.get("CC", "gcc")) else None
    setup(
        ext_modules=extensions(chosen_instruction_sets()),
        cmdclass={"build_ext": BuildForCompiler},
        options={"build_ext": {"parallel": os.cpu_count(), "compiler": compiler}},
    )
