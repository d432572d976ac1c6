"""Python mirrors of the structs that kernels take as arguments, parsed from arguments.cuh."""

from __future__ import annotations

import functools
import re
from ctypes import Array, Structure, c_double, c_float, c_int32, c_int64, c_uint64, sizeof
from enum import IntEnum
from types import SimpleNamespace
from typing import Any

from cyloss.cuda._compiler import SOURCES

_HEADER = re.sub(r"//.*", "", (SOURCES / "arguments.cuh").read_text())
CONSTANTS = {name: int(n) for name, n in re.findall(r"constexpr int (\w+) = (\d+);", _HEADER)}


def _enum(name: str) -> Any:
    (members,) = re.findall(rf"enum {name} {{(.*?)}}", _HEADER, re.DOTALL)
    return IntEnum(name, re.findall(r"\w+", members), start=0)


Conversion, Dtype, Phase = map(_enum, ("Conversion", "Dtype", "Phase"))
Status, Summed = map(_enum, ("Status", "Summed"))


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


@functools.cache
def leaves(struct: Any) -> list[tuple[tuple[str, ...], int, Any]]:
    """List a struct's pointers and reals: the names that lead to each, its offset and type."""
    found = []
    for name, member_type in struct._fields_:
        item = member_type._type_ if issubclass(member_type, Array) else member_type
        inner = leaves(item) if issubclass(item, Structure) else [((), 0, item)]
        start = getattr(struct, name).offset
        if item not in (c_int32, c_int64):
            for offset in range(start, start + sizeof(member_type), sizeof(item)):
                found += [((name, *path), offset + at, kind) for path, at, kind in inner]
    return found
