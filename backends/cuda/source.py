"""A kernel's text, and the layout of its arguments, which is read from its `struct Args`."""

import re
import struct
from collections.abc import Callable, Mapping
from functools import cache
from importlib.resources import files
from typing import Any

from refimpl.reference.arrays import Array

CODES = {"int": "i", "i64": "q", "float": "f", "Heads": "Pqqq", "TensorMap": "128s"}
HOPPER_NVRTC = (12, 9)  # earlier versions refuse the two architectures that `options` leads to


@cache
def read(name: str) -> str:
    return (files(__package__) / "kernels" / name).read_text()


def program(name: str, defines: Mapping[str, int], hardware: Callable[[str], str] = read) -> str:
    constants = "".join(f"#define {key} {int(value)}\n" for key, value in defines.items())
    headers = ["hardware.cuh", "hopper.cuh"] if defines.get("HOPPER") else ["hardware.cuh"]
    parts = [read("types.cuh"), *map(hardware, headers), read("common.cuh"), read(f"{name}.cu")]
    return constants + "\n".join(parts)


def options(defines: Mapping[str, int]) -> tuple[str, ...]:
    """NVRTC's. It keeps the first architecture that it is given, and CuPy adds the plain one last."""
    return ("--std=c++17", "-arch=sm_90a") if defines.get("HOPPER") else ("--std=c++17",)


@cache
def packer(name: str, pointer: Callable[[Array], int]) -> Callable[..., bytes]:
    """A function from keyword arguments to the bytes of the kernel's `Args`. None is a null pointer."""
    body = read(f"{name}.cu").partition("struct Args {")[2].partition("};")[0]
    fields = [
        (field.strip(" *"), "P" if "*" in stars + field else CODES[kind])
        for kind, stars, names in re.findall(r"(\w+)(\**) ([\w ,*]+);", re.sub("const |//.*", "", body))
        for field in names.split(",")
    ]
    layout = "".join(code for _, code in fields) + "0P"
    layout += f"{-struct.calcsize(layout) % 64}x" * ("TensorMap" in body)  # which aligns the whole struct
    pack, wanted = struct.Struct(layout).pack, dict(fields).keys()

    def packed(**arguments: Any) -> bytes:
        if arguments.keys() != wanted:
            raise TypeError(f"the {name} kernel lacks or does not take {sorted(arguments.keys() ^ wanted)}")
        values: list[Any] = []
        for field, code in fields:
            value = arguments[field]
            if code == "P":
                values.append(0 if value is None else pointer(value))
            elif code == "Pqqq":
                values += (0, 0, 0, 0) if value is None else (pointer(value), *value.strides[:3])
            else:
                values.append(value)
        return pack(*values)

    return packed
