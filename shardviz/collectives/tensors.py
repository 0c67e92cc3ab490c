"""Tensors as bytes, and back, for collectives and for a cluster's calls. Neither way copies."""

import ctypes
import mmap
import pickle
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from shardviz.collectives.groups import CPU, rank_device

HUGE_PAGES_FROM = 1 << 22


def is_dense(value: Any) -> bool:
    """Whether this is a tensor whose bytes are its elements."""
    return (
        type(value) in (torch.Tensor, torch.nn.Parameter)
        and value.layout == torch.strided
        and not (value.is_quantized or value.is_meta or value.is_nested)
    )


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor's elements in order as flat uint8; a view of it if it is contiguous."""
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous()
    # A tensor of under two elements counts as contiguous with any stride, which `view` refuses.
    return flat.as_strided((flat.numel(),), (1,)).view(torch.uint8)


def from_bytes(data: torch.Tensor, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    """The tensor whose `as_bytes` is `data`, on top of that same memory."""
    return data.new_empty(shape, dtype=dtype) if 0 in shape else data.view(dtype).view(shape)


def allocate(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """`torch.empty`, in memory that is quick to fill."""
    tensor = torch.empty(shape, dtype=dtype, device=device)
    if device.type == "cpu":
        _ask_for_huge_pages(tensor.untyped_storage())
    return tensor


def _ask_for_huge_pages(storage: torch.UntypedStorage) -> None:
    if hasattr(mmap, "MADV_HUGEPAGE") and storage.nbytes() >= HUGE_PAGES_FROM:
        skipped = -storage.data_ptr() % mmap.PAGESIZE
        start, size = storage.data_ptr() + skipped, storage.nbytes() - skipped
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)


class _LentMemory:
    """Torch's memory as numpy reads it. `Tensor.numpy()` would forbid resizing it ever after."""

    def __init__(self, storage: torch.UntypedStorage, start: int, size: int) -> None:
        self.storage = storage
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (size,),
            "data": (storage.data_ptr() + start, False),
        }


def receiving_buffer(size: int) -> np.ndarray:
    """Bytes for a socket to fill. A tensor that arrives in them takes them over, with no copy."""
    try:
        storage = torch.UntypedStorage(size, device=CPU)
    except RuntimeError as error:
        raise MemoryError(str(error)) from None
    _ask_for_huge_pages(storage)
    return np.asarray(_LentMemory(storage, 0, size))


def reduce_tensor(tensor: torch.Tensor) -> tuple[Any, ...]:
    """For a pickler: a dense tensor's own elements, as a buffer that may stay out of band.

    Torch's pickling copies the whole storage behind a view. A tensor that was on a GPU arrives on
    the receiving rank's device, and on the CPU of a process that is no rank.
    """
    flat = as_bytes(tensor.detach().cpu())
    data: Any = b""
    if len(flat):
        storage = flat.untyped_storage()
        if not storage.nbytes():  # as FSDP leaves a parameter between its uses
            raise pickle.PicklingError("a tensor's storage has been freed")
        data = np.asarray(_LentMemory(storage, int(flat.storage_offset()), len(flat)))
    form = tensor.dtype, tuple(tensor.shape), tensor.requires_grad, tensor.is_cuda
    return _rebuild, (pickle.PickleBuffer(data), *form)


def _rebuild(
    data: Any, dtype: torch.dtype, shape: tuple[int, ...], requires_grad: bool, was_on_gpu: bool
) -> torch.Tensor:
    tensor = torch.empty(0, dtype=dtype, device=CPU)
    if 0 not in shape:
        tensor.set_(_storage_of(data))
    device = rank_device() if was_on_gpu else CPU
    return tensor.resize_(shape).to(device).requires_grad_(requires_grad)


def _storage_of(data: Any) -> Any:
    """A storage that torch owns, and so can resize."""
    if not isinstance(getattr(data, "base", None), _LentMemory):
        arrived, data = data, receiving_buffer(memoryview(data).nbytes)
        data[:] = np.frombuffer(arrived, np.uint8)
    return data.base.storage
