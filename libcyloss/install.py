"""Builds libcyloss, and installs it with its header and the files for pkg-config and CMake."""

from __future__ import annotations

import argparse
import os
import re
from pathlib import Path

from libcyloss.build import SONAME, VERSION, build
from setup import C_FUNCTIONS

TEMPLATES = Path(__file__).with_name("templates")
FOLDERS = {".h": "include", ".pc": "lib/pkgconfig", ".cmake": "lib/cmake/cyloss"}


def shared_types() -> str:
    """Returns the statuses and the options, which are written once, in the package's header."""
    header = Path("cyloss/include/cyloss.h").read_text("utf-8")
    (types,) = re.findall(r"shares what follows. \*/\n(.*)\n/\* The shared part", header, re.S)
    return types


def cleared(path: Path) -> Path:
    """Makes room for a new file. Overwriting a library would crash the programs that use it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    return path


def install(prefix: str, staging: str) -> None:
    built, root = build(), Path(staging + prefix)
    os.umask(0o022)  # everyone may read what is installed
    library = f"{'bin' if built.is_dll else 'lib'}/{built.library.name}"
    cleared(root / library).write_bytes(built.library.read_bytes())
    (root / library).chmod(0o755)
    if built.is_dll:
        cleared(root / "lib/libcyloss.dll.a").write_bytes(Path(f"{built.library}.a").read_bytes())
    else:
        cleared(root / "lib" / SONAME).symlink_to(built.library.name)
        cleared(root / "lib/libcyloss.so").symlink_to(SONAME)
    values = {"PREFIX": prefix, "VERSION": VERSION, "LIBRARY": library, "SONAME": SONAME}
    values.update(TYPES=shared_types(), PROTOTYPES="\n".join(C_FUNCTIONS["library_prototypes"]()))
    for template in TEMPLATES.iterdir():
        text = re.sub(r"@(\w+)@", lambda match: values[match[1]], template.read_text("utf-8"))
        cleared(root / FOLDERS[template.suffix] / template.name).write_text(text, "utf-8")
    print(f"Installed libcyloss {VERSION} in {root}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefix", help="where the files will be used")
    parser.add_argument("staging", help="a folder to put in front of the prefix, or empty")
    arguments = parser.parse_args()
    install(os.path.abspath(os.path.expanduser(arguments.prefix or "/")), arguments.staging)
