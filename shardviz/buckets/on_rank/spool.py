"""A data loader's batches in a temporary file, so that none need be held in memory.

An analysis must know how many batches there are before it reads them, and `rerun` reads them
again, which a generator cannot do and a shuffling loader would do differently.
"""

import os
import pickle
import shutil
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import torch

from shardviz.errors import InputError
from shardviz.text import byte_size

_FIX = "Take fewer batches with itertools.islice, or set TMPDIR to a larger disk."


@dataclass(frozen=True, eq=False)
class Spool:
    """Some consecutive batches. The file goes when the spool that wrote it does."""

    path: str
    offsets: np.ndarray = field(repr=False)  # where each batch starts

    @classmethod
    def write(cls, batches: Iterable[Any]) -> Self:
        handle, path = tempfile.mkstemp(prefix="shardviz-batches-")
        try:
            with open(handle, "wb", buffering=0) as file:
                offsets = list(_dump(batches, file, shutil.disk_usage(path).free // 2))
        except BaseException:
            os.unlink(path)
            raise
        spool = cls(path, np.array(offsets, np.int64))
        weakref.finalize(spool, _remove, path, os.getpid())
        return spool

    def __len__(self) -> int:
        return len(self.offsets)

    def __getitem__(self, some: slice) -> Self:
        return replace(self, offsets=self.offsets[some])

    def __iter__(self) -> Iterator[Any]:
        try:
            with open(self.path, "rb") as file:
                for offset in self.offsets.tolist():
                    file.seek(offset)
                    yield pickle.load(file)
        except FileNotFoundError:
            raise InputError(
                f"The loader's batches were kept in {self.path}, which is gone. "
                "Analyze the loader again."
            ) from None


def _dump(batches: Iterable[Any], file: Any, most_bytes: int) -> Iterator[int]:
    for number, batch in enumerate(batches):
        yield file.tell()
        try:
            _CompactPickler(file, protocol=5).dump(batch)
        except OSError as error:
            raise InputError(f"Cannot keep batch {number:,}: {error.strerror}. {_FIX}") from None
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise InputError(
                f"Batch {number:,} holds something that is not data ({error}). Yield its ids alone."
            ) from None
        if file.tell() > most_bytes:
            raise InputError(
                f"The first {number + 1:,} batches fill {byte_size(most_bytes)}, half of the free "
                f"space in {tempfile.gettempdir()}. {_FIX}"
            )


class _CompactPickler(pickle.Pickler):
    """A view of a tensor or of an Arrow table would be written with all that it was taken from."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            if value.is_floating_point():  # numpy lacks some of these dtypes
                return value.detach().cpu().clone().__reduce_ex__(5)
            return torch.from_numpy, (value.cpu().numpy().copy(),)
        if isinstance(value, pa.Table | pa.RecordBatch):
            return value.take(np.arange(len(value))).__reduce__()
        return NotImplemented


def _remove(path: str, writer: int) -> None:
    if os.getpid() == writer:  # not in a forked worker of some loader
        Path(path).unlink(missing_ok=True)
