"""Python mirrors of the structs that kernels take as arguments, parsed from arguments.cuh."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from ctypes import Structure, c_double, c_float, c_int32, c_int64, c_uint64
from enum import IntEnum
from types import SimpleNamespace
from typing import Any

from cyloss.cuda._compiler import SOURCES

_HEADER = re.sub(r"//.*", "", (SOURCES / "arguments.cuh").read_text())
CONSTANTS = {name: int(n) for name, n in re.findall(r"constexpr int (\w+) = (\d+);", _HEADER)}


def _enum(name: str) -> Any:
    (members,) = re.findall(rf"enum {name} {{(.*?)}}", _HEADER, re.DOTALL)
    return IntEnum(name, re.findall(r"\w+", members), start=0)


Conversion, Dtype, Phase, Status = map(_enum, ("Conversion", "Dtype", "Phase", "Status"))


@functools.cache
def structs(in_double: bool) -> SimpleNamespace:
    """Return the header's structs as ctypes classes, by name. Pointers become integers."""
    types: dict[str, Any] = {"int": c_int32, "index_t": c_int64, "double": c_double}
    types["real"] = c_double if in_double else c_float
    for name, body in re.findall(r"struct (\w+) {(.*?)}", _HEADER, re.DOTALL):
        fields = []
        for member_type, members in re.findall(r"(?:const )?(?:unsigned )?(\w+) ([^;]+);", body):
            for star, member, length in re.findall(r"(\*?)(\w+)(?:\[(\w+)\])?", members):
                item: Any = c_uint64 if star else types[member_type]
                fields.append(
                    (member, item * int(CONSTANTS.get(length, length)) if length else item)
                )
        # Without slots, setting a misspelt member would pass unnoticed.
        types[name] = type(name, (Structure,), {"_fields_": fields, "__slots__": ()})
    return SimpleNamespace(**types)


def fill(struct: Structure, values: dict[str, Any]) -> None:
    """Set every member of `struct` to the entry of the same name in `values`."""
    for name, *_ in struct._fields_:
        setattr(struct, name, values[name])


def pointer_offsets(struct: Any) -> Iterator[int]:
    """Yield the byte offset of each pointer in a struct type, including its nested structs."""
    for name, member_type in struct._fields_:
        offset = getattr(struct, name).offset
        if member_type is c_uint64:
            yield offset
        elif issubclass(member_type, Structure):
            yield from (offset + inner for inner in pointer_offsets(member_type))
