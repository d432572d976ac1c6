"""The module, the .pxd, the header and the manual all declare what is pinned, and nothing else."""

import ctypes
import os
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pins
import pytest
from binding import Options, capsule_name, default_options, parameters_of
from support.optional import IS_CI

import cyloss
from cyloss import _cpu

PXD = re.sub(r"#.*", "", Path(cyloss.__file__).with_name("_cpu.pxd").read_text())
MANUAL = Path(__file__).parents[2] / "docs/c-api.md"
INCLUDES = [f"-I{cyloss.get_include()}", "-isystem", sysconfig.get_path("include")]
FIELDS = [f"{spelling} {name}" for _, spelling, name, _ in pins.OPTIONS]
CONSUMER = """
#include <cyloss.h>

int start(void) { return cyloss_import(); }
int row(const float *x, float *out) { return cyloss_softmax_f32(x, 1, 3, 1, NULL, out); }
const char *message(int status) { return cyloss_status_message(status); }
void get_defaults(cyloss_options *options) { *options = cyloss_default_options(); }
"""


def tidy(declarations):
    """In the spelling of the pins."""
    words = " ".join(declarations.replace("cyloss_options", "Options").split())
    return re.sub(r" ?\* ?", "* ", words).strip(" ,")


def compile_c(compiler, source, *flags):
    command = [*compiler.split(), *INCLUDES, *flags, "-"]
    done = subprocess.run(command, input=source, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def test_the_module_exports_the_signatures_that_cython_consumers_compare():
    def as_cython_spells(spelling):
        spelling = spelling.replace("Options", "__pyx_t_6cyloss_4_cpu_Options")
        return re.sub(r"const (\w+)", r"\1 const", spelling).replace("*", " *")

    signatures = {}
    for name, (result, _) in pins.FUNCTIONS.items():
        types = ", ".join(as_cython_spells(spelling) for spelling, _ in parameters_of(name))
        signatures[name] = f"{as_cython_spells(result)} ({types})".replace("* (", "*(")
    exported = {name: capsule_name(each).decode() for name, each in _cpu.__pyx_capi__.items()}
    assert exported == signatures


def test_the_layout_has_no_padding():
    """A field added into padding would not change the size by which consumers are told apart."""
    end = 0
    for offset, _, name, _ in pins.OPTIONS:
        assert getattr(Options, name).offset == offset == end
        end += getattr(Options, name).size
    assert ctypes.sizeof(Options) == end


def test_the_pxd():
    functions = re.findall(r"^cdef (?!inline)(.+?) (\w+)\(([^)]*)\) noexcept nogil$", PXD, re.M)
    assert {name: (result, tidy(rest)) for result, name, rest in functions} == pins.FUNCTIONS
    constants = re.findall(r"^ +([A-Z_]+) = (\d+)", PXD, re.M)
    assert {name: int(value) for name, value in constants} == pins.CONSTANTS
    struct = re.search(r"ctypedef struct Options:\n(.*?)\n\n", PXD, re.S)[1]
    assert [tidy(line) for line in struct.splitlines()] == FIELDS
    defaults = re.findall(r"(\w+)=([^,\s]+)", PXD)
    assert defaults == [(name, default) for _, _, name, default in pins.OPTIONS]


def test_the_header():
    header = compile_c("cc -xc", "#include <cyloss.h>", "-E", "-P")
    functions = re.findall(r"static ([\w *]+)\(\*cyloss_(\w+)\) *\(([^)]*)\) =", header)
    assert {name: (tidy(result), tidy(rest)) for result, name, rest in functions} == pins.FUNCTIONS
    assert set(re.findall(r'cyloss_bind_\(exports, "(\w+)", &cyloss_\1\)', header)) == {
        *pins.FUNCTIONS
    }
    constants = re.findall(r"CYLOSS_(\w+) = (\d+)", header)
    assert {name: int(value) for name, value in constants} == pins.CONSTANTS
    struct = re.search(r"\{([^{}]*);\s*\} cyloss_options;", header)[1]
    assert [tidy(field) for field in struct.split(";")] == FIELDS


def test_a_library_needs_no_link_flags_and_gets_the_pinned_defaults(tmp_path):
    compile_c("cc -xc", CONSUMER, "-shared", "-fPIC", "-o", tmp_path / "consumer.so")
    consumer, options = ctypes.PyDLL(str(tmp_path / "consumer.so")), Options()
    consumer.get_defaults(ctypes.byref(options))
    assert bytes(options) == bytes(default_options())

    row = (ctypes.c_float * 3)(5, float("-inf"), 5)
    consumer.message.restype = ctypes.c_char_p
    status = consumer.row(row, row)
    assert (status, row[0]) == (pins.CONSTANTS["STATUS_NOT_IMPORTED"], 5)
    assert b"cyloss_import()" in consumer.message(status)
    assert (consumer.start(), consumer.row(row, row), list(row)) == (0, 0, [0.5, 0, 0.5])


@pytest.mark.parametrize("language", ["-xc -std=c99", "-xc++ -std=c++11"])
@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_the_header_compiles_without_warnings(compiler, language):
    if not IS_CI and not shutil.which(compiler):
        pytest.skip(f"needs {compiler}")
    warnings = ["-Wall", "-Wextra", "-Wpedantic", "-Wconversion", "-Wshadow", "-Werror"]
    for source in (CONSUMER, "#include <cyloss.h>\n#include <cyloss.h>\n"):
        compile_c(f"{compiler} {language}", source, *warnings, "-O2", "-c", "-o", os.devnull)


def test_the_manual_names_everything():
    names = [*pins.CONSTANTS, *pins.OPERATIONS, *(name for _, _, name, _ in pins.OPTIONS)]
    manual = MANUAL.read_text("utf-8")
    assert [name for name in names if f"`{name}`" not in manual] == []
