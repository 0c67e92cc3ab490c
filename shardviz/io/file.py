"""A path with the reader's options."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass

from shardviz.checks import whole
from shardviz.errors import InputError, unknown

ID_KINDS = ("integer", "hex", "text")
PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class File:
    """A file, folder, glob or list of these, with options for what the reader cannot tell.

    >>> sv.File("ratings.dat", sep="::", header=["user", "movie", "rating", "time"]).sep
    '::'

    Pass it wherever a path is taken. An option that is left out is worked out from the file.

    - `sep`: what separates cells; `" "` is any run of spaces and tabs.
    - `header`: whether the first row holds names, or the names for a file that has none.
    - `skip_lines`: how many lines lie above the table. No line below them is then a comment.
    - `encoding`: any that Python knows.
    - `ids`: `"integer"`, `"hex"` or `"text"`, or a dict of these by column.
    - `missing`: further texts that mean "no id".
    - `thousands`: `","` or `"."`, the mark that groups digits.
    """

    path: PathLike | Sequence[PathLike]
    _: KW_ONLY
    sep: str | None = None
    header: bool | Sequence[str] | None = None
    skip_lines: int | None = None
    encoding: str | None = None
    ids: str | Mapping[str, str] | None = None
    missing: Sequence[str] = ()
    thousands: str | None = None

    def __post_init__(self) -> None:
        paths = self.path if isinstance(self.path, list | tuple) else [self.path]
        is_path = bool(paths) and all(isinstance(path, str | os.PathLike) for path in paths)
        self._require("path", is_path, "a path or a list of paths")
        self._require("sep", self.sep is None or _is_sep(self.sep), "text such as ';' or '::'")
        is_header = self.header is None or isinstance(self.header, bool) or _is_texts(self.header)
        self._require("header", is_header, "True, False or a list of names")
        if not isinstance(self.skip_lines, bool | None):  # True is one line
            whole("skip_lines", self.skip_lines, least=0, most=None)
        is_encoding = self.encoding is None or _is_encoding(self.encoding)
        self._require("encoding", is_encoding, "an encoding such as 'utf-8' or 'cp1252'")
        self._require("missing", _is_texts(self.missing), "a list of texts")
        self._require("thousands", self.thousands in (None, ",", "."), "',' or '.'")
        for kind in self.ids.values() if isinstance(self.ids, Mapping) else [self.ids]:
            if kind is not None and kind not in ID_KINDS:
                raise unknown("kind of ids", kind, ID_KINDS)

    def _require(self, option: str, holds: bool, wanted: str) -> None:
        if not holds:
            raise InputError(f"Cannot use {option}={getattr(self, option)!r}. Pass {wanted}.")

    def __repr__(self) -> str:
        given = {name: value for name, value in vars(self).items() if value not in (None, ())}
        options = [f", {name}={value!r}" for name, value in given.items() if name != "path"]
        return f"File({self.path!r}{''.join(options)})"


def _is_sep(sep: object) -> bool:
    return isinstance(sep, str) and bool(sep) and not set(sep) & set('"\r\n\0')


def _is_texts(values: object) -> bool:
    return isinstance(values, list | tuple) and all(isinstance(value, str) for value in values)


def _is_encoding(name: str) -> bool:
    try:
        "a".encode(name)
    except (LookupError, TypeError, ValueError):
        return False
    return True
