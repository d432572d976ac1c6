"""Compiles and links libcyloss. The kernels get the package's flags, and so give its bits."""

from __future__ import annotations

import hashlib
import os
import re
import shlex
import subprocess
from pathlib import Path

from setuptools import Distribution, Extension
from setuptools.modified import newer_group

import setup

(VERSION,) = re.findall(r'__version__ = "(.+)"', Path("cyloss/_api/config.py").read_text("utf-8"))
SONAME = "libcyloss.so.0"  # releases only add to the interface, so this number stays
EXPORTED = ["version", "status_message", "init_options"]
EXPORTED += [name for name, _, _ in setup.C_FUNCTIONS["functions"]()]
LINK_FLAGS = [
    "-shared",
    # Drop the modules' set-up, and fail if anything else needs Python.
    "-Wl,--gc-sections,--no-undefined",
    # Each build of the kernels defines Cython's flag for "this module is __main__", and on
    # Windows the replacement for pthread_key_delete in platform.h.
    "-Wl,--allow-multiple-definition",
]
# OpenMP's idle threads outlive a `dlclose`, so the code that they run must stay loaded.
ELF_FLAGS = [f"-Wl,-soname,{SONAME}", "-Wl,-z,nodelete", "-ldl"]


class BuildLibrary(setup.BuildForCompiler):
    """Compiles the extensions as setup.py does, but links them all into one library."""

    threaded = "libcyloss.library"

    def build_extensions(self) -> None:
        # A folder for each compiler and its flags, so that a new CC never reuses stale objects.
        command = repr([self.compiler.compiler_so, os.environ.get("LDFLAGS")])
        self.folder = Path("build/libcyloss", hashlib.sha256(command.encode()).hexdigest()[:12])
        self.is_dll = self.defines("_WIN64")
        self.library = self.folder / ("libcyloss.dll" if self.is_dll else f"libcyloss.so.{VERSION}")
        super().build_extensions()
        objects = [self.object_of(extension) for extension in self.extensions]
        if newer_group(objects, self.library):
            self.link(objects)

    def object_of(self, extension: Extension) -> str:
        return self.compiler.object_filenames(extension.sources, output_dir=str(self.folder))[0]

    def build_extension(self, extension: Extension) -> None:
        inputs = [*extension.sources, *extension.depends, __file__]
        if newer_group(inputs, self.object_of(extension)):
            self.compiler.compile(
                extension.sources,
                output_dir=str(self.folder),
                macros=extension.define_macros,
                include_dirs=extension.include_dirs,
                extra_postargs=extension.extra_compile_args,
            )

    def adapt_to_mingw(self) -> None:
        super().adapt_to_mingw()
        # This linker resolves symbols even in what it drops, so the compiler must drop the set-up.
        for extension in self.extensions:
            extension.define_macros.append(("PyMODINIT_FUNC", "static PyObject *"))
            extension.define_macros.append(("Py_NO_ENABLE_SHARED", "1"))  # or Python.h resets that

    def link(self, objects: list[str]) -> None:
        """Links without Python's own linker flags, which would name its folders."""
        script = self.folder / "exported.map"
        names = "".join(f"cyloss_{name}; " for name in EXPORTED)
        script.write_text(f"{{ global: {names}local: *; }};\n")
        dll_flags = [f"-Wl,--out-implib,{self.library}.a"]
        command = [
            *self.compiler.linker_exe,
            *shlex.split(os.environ.get("CFLAGS", "")),
            *shlex.split(os.environ.get("LDFLAGS", "")),
            *objects,
            *LINK_FLAGS,
            *(dll_flags if self.is_dll else ELF_FLAGS),
            f"-Wl,--version-script={script}",
            *self.ext_map[self.threaded].extra_link_args,
            *("-pthread", "-lm", "-o", self.library),
        ]
        subprocess.run(command, check=True)


def build() -> BuildLibrary:
    """Brings the library up to date, and returns the finished command, which says where it is."""
    setup.write_c_functions()
    entry = setup.translate(BuildLibrary.threaded, inlines_own=True)
    entry.include_dirs.append("libcyloss")
    entry.define_macros.append(("CYLOSS_VERSION", f'"{VERSION}"'))
    entry.depends += ["libcyloss/no_python.h", "cyloss/_api/config.py"]
    # Without the last flag, the functions would be compiled as if a program could replace them.
    entry.extra_compile_args += [*setup.SEPARABLE, "-fno-semantic-interposition"]
    extensions = [*setup.kernel_variants(setup.INSTRUCTION_SETS), entry]
    command = BuildLibrary(Distribution({"ext_modules": extensions}))
    command.parallel = os.cpu_count()
    command.ensure_finalized()
    command.run()
    return command


if __name__ == "__main__":
    print(build().library)
