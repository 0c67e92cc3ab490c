"""A module to be analysed, from JAX, a string or a file."""

import codecs
import os
from pathlib import Path
from typing import NamedTuple

from shardviz.axes.model.mesh import Mesh
from shardviz.errors import InputError

MAX_MODULE_BYTES = 2**30


class Module(NamedTuple):
    """`mesh` and `platform` are those that JAX lowered it for, where known."""

    text: str | bytes  # bytes for MLIR's bytecode
    name: str = "<module>"
    function: str | None = None
    mesh: Mesh | None = None
    platform: str | None = None


def read_module(given: object) -> Module:
    """A string with no brace and no line break is a path."""
    name = Module("").name
    if isinstance(given, os.PathLike) or (isinstance(given, str) and not set(given) & set("{\n")):
        name = os.fspath(given)
        try:
            if not Path(name).is_file():
                raise InputError(f"There is no file {name!r}. Pass a module's text, or its path.")
            with open(name, "rb") as file:
                given = file.read(min(os.path.getsize(name), MAX_MODULE_BYTES) + 1)
        except OSError as error:
            raise InputError(f"Cannot read {name[:200]!r}: {error.strerror}.") from None
    if not isinstance(given, str | bytes):
        raise InputError(
            f"from_mlir takes a module's text or path, not a {type(given).__name__}. "
            "Pass lowered.as_text(debug_info=True), or use from_jax."
        )
    if len(given) > MAX_MODULE_BYTES:
        raise InputError(
            "The module is over 1 GiB, which is past the limit. Pass weights to the function as "
            "arguments, so that they are not written into it."
        )
    if isinstance(given, bytes) and given.startswith(b"ML\xefR"):
        return Module(given, name)
    try:
        raw = given if isinstance(given, bytes) else given.encode()
        is_wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return Module(raw.decode("utf-16" if is_wide else "utf-8-sig"), name)
    except UnicodeError:
        raise InputError(
            f"{name} is neither UTF-8 text nor MLIR bytecode. Save it as text."
        ) from None
