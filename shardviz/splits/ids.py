"""Ids as users give them, and the 64-bit keys that stand for them."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import torch
import xxhash

from shardviz.errors import InputError
from shardviz.io import IdColumn, as_ids

NODE = "node"  # the type of every node in a graph without types
MOST_COUNTED = 2**32  # ids in a range, and places in a mask


@dataclass(frozen=True, eq=False)
class Ids:
    """A column of ids: an int32 or int64 tensor (wrapped, if `unsigned`), or Arrow strings."""

    values: Any
    unsigned: bool = False

    @classmethod
    def of(cls, values: Any, name: str) -> Ids:
        """Check a flat list, array, tensor or Series. A tensor stays on its device."""
        if isinstance(values, range):
            if values[MOST_COUNTED:]:
                raise InputError(f"{name} counts out over 2^32 ids. Pass those that exist.")
            values = np.arange(values.start, values.stop, values.step)
        if isinstance(values, set | frozenset):
            values = list(values)
        if len(getattr(values, "shape", [0])) != 1:
            raise InputError(
                f"{name} has the shape {tuple(values.shape)}, but must be a flat list of ids."
            )
        if isinstance(values, torch.Tensor) and values.dtype in (torch.int32, torch.int64):
            return cls(values)
        column = as_ids(values, name).complete(name)
        if column.lengths is not None:
            raise InputError(
                f"{name} holds lists. Pass flat ids; or, to audit edges, tuples or 2 × E."
            )
        ids = cls.of_column(column)
        on_device = isinstance(values, torch.Tensor)
        return cls(ids.values.to(values.device), ids.unsigned) if on_device else ids

    @classmethod
    def of_column(cls, column: IdColumn) -> Ids:
        if not isinstance(column.values, np.ndarray):
            return cls(column.values)
        return cls(
            torch.from_numpy(np.require(column.values, requirements=["C", "W"])), column.unsigned
        )

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: slice | np.ndarray) -> Ids:
        if not self.is_text:
            return Ids(self.values[rows], self.unsigned)
        # A copy, since a slice of Arrow strings would be sent with all the rest.
        positions = np.arange(*rows.indices(len(self))) if isinstance(rows, slice) else rows
        return Ids(self.values.take(positions))

    @property
    def is_text(self) -> bool:
        return not isinstance(self.values, torch.Tensor)

    @property
    def form(self) -> str:
        """One of "string", "uint64", "int64" and "int32"."""
        if self.is_text:
            return "string"
        return "uint64" if self.unsigned else str(self.values.dtype).removeprefix("torch.")

    @cached_property
    def keys(self) -> torch.Tensor:
        """Integers as they are; for a string, the XXH64 of its UTF-8, read as signed."""
        if not self.is_text:
            return self.values
        encoded = self.values.dictionary_encode()
        texts = encoded.dictionary.cast(pa.large_binary()).to_pylist()
        keys = np.fromiter(map(xxhash.xxh64_intdigest, texts), np.uint64, len(texts))
        return torch.from_numpy(keys.view(np.int64)[encoded.indices.to_numpy()])

    def spelled(self) -> np.ndarray:
        """The ids as the user wrote them."""
        if self.is_text:
            return self.values.to_numpy(zero_copy_only=False)
        values = self.values.cpu().numpy().astype(np.int64)
        return values.view(np.uint64) if self.unsigned else values


def is_edge_type(key: Any) -> bool:
    return isinstance(key, tuple) and len(key) == 3 and all(isinstance(one, str) for one in key)


def edge_ends(edges: Any, name: str) -> tuple[Ids, Ids]:
    """The sources and destinations of a 2 × E array, two flat arrays, or a list of pairs."""
    if hasattr(edges, "columns") or getattr(edges, "layout", torch.strided) != torch.strided:
        raise InputError(
            f"{name} is a table or a sparse matrix. Pass its two columns or rows of ids, as "
            "[sources, destinations]."
        )
    edges = [] if getattr(edges, "shape", None) == (0,) else edges
    shape = getattr(edges, "shape", None)
    if shape is not None and (len(shape) != 2 or shape[0] != 2):
        cure = "Pass its transpose, .T" if shape[1:] == (2,) else "Stack sources on destinations"
        raise InputError(f"{name} has the shape {tuple(shape)}, but edges are 2 × E. {cure}.")
    if shape is None:
        edges = _two_rows(edges, name)
    src, dst = Ids.of(edges[0], f"{name} (sources)"), Ids.of(edges[1], f"{name} (destinations)")
    if len(src) != len(dst):
        raise InputError(
            f"{name} has {len(src):,} sources but {len(dst):,} destinations. "
            "Give one of each for every edge."
        )
    return src, dst


def is_pairs(values: Any) -> bool:
    """Whether this is a list of (source, destination) tuples."""
    if not isinstance(values, list | tuple | set | frozenset):
        return False
    return all(isinstance(pair, tuple) and len(pair) == 2 for pair in values)


def _two_rows(edges: Any, name: str) -> Any:
    if is_pairs(edges):
        return [pair[0] for pair in edges], [pair[1] for pair in edges]
    if isinstance(edges, list | tuple) and len(edges) == 2 and all(map(is_row, edges)):
        return edges
    raise InputError(
        f"{name} is a {type(edges).__name__} that holds no edges. Pass a 2 × E tensor, "
        "[sources, destinations], or a list of (source, destination) tuples."
    )


def is_row(value: Any) -> bool:
    return isinstance(value, list | tuple | range) or getattr(value, "ndim", 0) == 1
