"""Values as bytes, and back.

A message is the value's structure, followed by the raw bytes of its tensors, which need not leave
their device. The structure is in pickle's format, but without `allow_pickle` it is written from
and read into plain data only: no other class or function is ever looked up.
"""

import io
import pickle
from collections import OrderedDict
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from functools import partial
from typing import Any

import cloudpickle
import numpy as np
import torch

from shardviz.collectives.groups import CPU, current_gpu
from shardviz.collectives.tensors import allocate, as_bytes, from_bytes, is_dense
from shardviz.errors import InputError

ALIGNMENT = 16  # the widest dtype, complex128
TEXT = 0  # the `structure` of a lone string, which skips pickle's copies


@dataclass(frozen=True)
class Message:
    """Flat uint8 `data`, whose first `structure` bytes describe the rest."""

    data: torch.Tensor
    structure: int


def _tensor(start: int, dtype: str, shape: tuple[int, ...], on_gpu: bool) -> torch.Tensor:
    """Marks a tensor's place in the structure; `_read_tensor` is called in its stead."""
    raise pickle.UnpicklingError("a tensor was read apart from its message")


def _array(data: bytearray, dtype: str, shape: tuple[int, ...], scalar: bool) -> Any:
    array = np.ndarray(shape, dtype, buffer=data)
    return array[()] if scalar else array


_PLAIN_CLASSES = (complex, Decimal, Fraction, OrderedDict, torch.Size)
_PLAIN_NAMES = {(maker.__module__, maker.__name__): maker for maker in (*_PLAIN_CLASSES, _array)}


def _aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


class _MessagePickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, allow_pickle: bool) -> None:
        super().__init__(file, protocol=5)
        self.allow_pickle = allow_pickle
        self.tensors: list[tuple[int, torch.Tensor]] = []
        self.tensor_bytes = 0

    def reducer_override(self, value: Any) -> Any:
        """Pickle calls this for all but None, bool, int, float, text and built-in containers."""
        if is_dense(value):
            start, data = _aligned(self.tensor_bytes), as_bytes(value)
            self.tensors.append((start, data))
            self.tensor_bytes = start + len(data)
            dtype = str(value.dtype).removeprefix("torch.")
            return _tensor, (start, dtype, tuple(value.shape), value.is_cuda)
        scalar = isinstance(value, np.generic)
        if (scalar or type(value) is np.ndarray) and value.dtype.kind in "biufcmMSU":
            return _array, (bytearray(value.tobytes()), value.dtype.str, value.shape, scalar)
        is_maker = any(value is maker for maker in (_tensor, *_PLAIN_NAMES.values()))
        if is_maker or type(value) in _PLAIN_CLASSES:
            return NotImplemented
        if self.allow_pickle:
            return super().reducer_override(value)
        kind = f"{value.layout} tensor" if type(value) is torch.Tensor else type(value).__name__
        raise InputError(
            f"Cannot send a value of type {kind}. Send dense tensors, arrays, numbers, text, None, "
            "or lists and dicts of these; all_gather and broadcast take other objects if every "
            "rank passes allow_pickle=True."
        )


class _MessageUnpickler(pickle.Unpickler):
    def __init__(self, message: Message, allow_pickle: bool) -> None:
        super().__init__(io.BytesIO(message.data[: message.structure].cpu().numpy().data))
        self.tensor_data = message.data[_aligned(message.structure) :]
        self.allow_pickle = allow_pickle

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, _tensor.__name__):
            return partial(_read_tensor, self.tensor_data)
        if self.allow_pickle:
            return super().find_class(module, name)
        if (module, name) not in _PLAIN_NAMES:
            raise InputError(
                f"Reading a {module}.{name} from another rank needs allow_pickle=True."
            )
        return _PLAIN_NAMES[module, name]


def _read_tensor(
    data: torch.Tensor, start: int, dtype: str, shape: tuple[int, ...], on_gpu: bool
) -> torch.Tensor:
    kind = getattr(torch, dtype)
    size = torch.Size(shape).numel() * kind.itemsize
    device = current_gpu() if on_gpu and torch.cuda.is_available() else CPU
    # The copy gives it a storage of its own dtype, which torch.save and pickle insist on.
    return from_bytes(data[start : start + size], kind, shape).to(device, copy=True)


def _from_buffer(data: bytearray | memoryview) -> torch.Tensor:
    return torch.from_numpy(np.frombuffer(data, np.uint8))


def encode(value: Any, device: torch.device, allow_pickle: bool = False) -> Message:
    """The message for a value, on `device`. It shares no memory with the value."""
    if type(value) is str:
        return Message(_from_buffer(bytearray(value, "utf-8", "surrogatepass")).to(device), TEXT)
    file = io.BytesIO()
    writer = _MessagePickler(file, allow_pickle)
    writer.dump(value)
    structure = _from_buffer(file.getbuffer())
    if not writer.tensors:
        return Message(structure.to(device), len(structure))
    offset = _aligned(len(structure))
    data = allocate([offset + writer.tensor_bytes], torch.uint8, device)
    data[: len(structure)] = structure
    for start, tensor in writer.tensors:
        data[offset + start : offset + start + len(tensor)] = tensor
    return Message(data, len(structure))


def decode(message: Message, allow_pickle: bool = False) -> Any:
    if message.structure == TEXT:
        return str(message.data.cpu().numpy().data, "utf-8", "surrogatepass")
    return _MessageUnpickler(message, allow_pickle).load()
