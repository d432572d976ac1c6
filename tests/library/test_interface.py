"""What the installed library declares, exports and needs."""

import ctypes
import os
import re

import pins
import pytest
from binding import default_options
from support.environments import run
from support.library import WARNINGS, pkg_config

import cyloss

FUNCTIONS = {**pins.FUNCTIONS, "version": ("const char*", "void")}
FUNCTIONS["init_options"] = "void", "Options* options, size_t size"


def test_the_files(prefix):
    files = {str(path.relative_to(prefix)) for path in prefix.rglob("*") if path.is_file()}
    assert files == {
        "include/libcyloss.h",
        *(f"lib/libcyloss.so{suffix}" for suffix in ("", ".0", f".{cyloss.__version__}")),
        "lib/pkgconfig/cyloss.pc",
        *(f"lib/cmake/cyloss/cyloss-config{suffix}.cmake" for suffix in ("", "-version")),
    }


def test_only_the_pinned_functions_are_visible(prefix):
    listed = run("nm", "--dynamic", "--defined-only", "lib/libcyloss.so", cwd=prefix)
    assert {line.split()[-1] for line in listed.splitlines()} == {f"cyloss_{f}" for f in FUNCTIONS}


def test_it_needs_no_python_and_names_no_folder(prefix):
    assert "Py" not in run("nm", "--undefined-only", "lib/libcyloss.so", cwd=prefix)
    section = run("readelf", "--dynamic", "lib/libcyloss.so", cwd=prefix)
    needed = re.findall(r"\(NEEDED\).*\[(\w+)", section)
    assert {"libgomp"} <= {*needed} <= {"libgomp", "libm", "libc", "libpthread", "ld"}
    assert "soname: [libcyloss.so.0]" in section
    assert "PATH)" not in section


def test_the_version(prefix):
    version = ctypes.CDLL(str(prefix / "lib/libcyloss.so")).cyloss_version
    version.restype = ctypes.c_char_p
    assert [version().decode()] == pkg_config(prefix, "--modversion") == [cyloss.__version__]


def test_the_header_declares_what_is_pinned(prefix):
    def tidy(text):
        text = text.replace("cyloss_options", "Options").replace("ptrdiff_t", "Py_ssize_t")
        return re.sub(r" ?\* ?", "* ", " ".join(text.split())).strip()

    header = (prefix / "include/libcyloss.h").read_text()
    declared = re.findall(r"^([\w *]+)cyloss_(\w+)\(([^)]*)\);", header, re.M)
    assert {name: (tidy(result), tidy(rest)) for result, name, rest in declared} == FUNCTIONS
    constants = re.findall(r"CYLOSS_(\w+) = (\d+)", header)
    assert {name: int(value) for name, value in constants} == pins.CONSTANTS
    assert re.findall(r"#include <(.+)>", header) == ["math.h", "stddef.h", "stdint.h"]


@pytest.mark.parametrize("language", ["-xc -std=c99", "-xc++ -std=c++11"])
@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_the_header_compiles_cleanly_and_has_the_defaults(prefix, tmp_path, compiler, language):
    (tmp_path / "defaults").write_text(
        "#include <libcyloss.h>\n#include <libcyloss.h>\n#include <stdio.h>\n"
        "int main(void) { cyloss_options options = cyloss_default_options();"
        'return !fwrite(&options, sizeof options, 1, fopen("bytes", "wb")); }\n'
    )
    run(compiler, *language.split(), *WARNINGS, f"-I{prefix}/include", "defaults", cwd=tmp_path)
    run(os.path.join(tmp_path, "a.out"), cwd=tmp_path)
    assert (tmp_path / "bytes").read_bytes() == bytes(default_options())


@pytest.mark.parametrize("change", [0, -40, 16], ids=["this release", "earlier", "later"])
def test_init_options_fills_a_struct_of_any_release(prefix, change):
    init_options = ctypes.CDLL(str(prefix / "lib/libcyloss.so")).cyloss_init_options
    defaults, memory = default_options(), ctypes.create_string_buffer(b"\xff" * 300, 300)
    defaults.size += change
    for address in memory, None:
        init_options(address, ctypes.c_size_t(defaults.size))
    assert memory.raw == bytes(defaults)[: defaults.size].ljust(300, b"\xff")
