"""The passes of `cpu` as Triton kernels, which give the same bits."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardviz.splits.kernels import cpu

BLOCK = 2048

WIDE_FIRST, WIDE_SECOND = tl.constexpr(cpu.WIDE_FIRST), tl.constexpr(cpu.WIDE_SECOND)
NARROW_FIRST = tl.constexpr(cpu.NARROW_FIRST)
NARROW_SECOND = tl.constexpr(cpu.NARROW_SECOND)


@triton.jit
def _hash(key: tl.tensor, salt: tl.tensor) -> tl.tensor:
    if key.dtype == tl.int32:
        x = key + 1
        for _ in tl.static_range(2):
            x = (x ^ (x >> 16)) * NARROW_FIRST
            x = (x ^ (x >> 15)) * NARROW_SECOND
            x = x ^ (x >> 16)
    else:
        x = (key ^ salt) + 1
        for _ in tl.static_range(2):
            x = (x ^ (x >> 30)) * WIDE_FIRST
            x = (x ^ (x >> 27)) * WIDE_SECOND
            x = x ^ (x >> 31)
    return x


@triton.jit
def _places(block: tl.constexpr) -> tl.tensor:
    """This program's positions, in 64 bits, since there may be over 2^31 ids."""
    return tl.program_id(0).to(tl.int64) * block + tl.arange(0, block)


@triton.jit(do_not_specialize=["salt"])
def _hash_all(
    keys: tl.tensor, hashes: tl.tensor, salt: tl.tensor, count: tl.tensor, block: tl.constexpr
) -> None:
    at = _places(block)
    tl.store(hashes + at, _hash(tl.load(keys + at, at < count), salt), at < count)


@triton.jit(do_not_specialize=["salt"])
def _top_bytes(
    keys: tl.tensor,
    tops: tl.tensor,
    ends: tl.tensor,
    salt: tl.tensor,
    count: tl.tensor,
    shift: tl.constexpr,
    block: tl.constexpr,
) -> None:
    at = _places(block)
    # Places past the end repeat the first key, which leaves the least and greatest as they are.
    value = _hash(tl.where(at < count, tl.load(keys + at, at < count), tl.load(keys)), salt)
    tl.store(tops + at, (value >> shift).to(tl.uint8), at < count)
    tl.store(ends + 2 * tl.program_id(0), tl.min(value))
    tl.store(ends + 2 * tl.program_id(0) + 1, tl.max(value))


@triton.jit(do_not_specialize=["salt", "last_train", "last_val"])
def _settle(
    keys: tl.tensor,
    tops: tl.tensor,
    salt: tl.tensor,
    last_train: tl.tensor,
    last_val: tl.tensor,
    count: tl.tensor,
    shift: tl.constexpr,
    block: tl.constexpr,
) -> None:
    at = _places(block)
    top = tl.load(tops + at, at < count).to(tl.int64)
    unsettled = (top == last_train.to(tl.int64) >> shift) | (top == last_val.to(tl.int64) >> shift)
    exact = _hash(tl.load(keys + at, unsettled & (at < count)), salt)
    value = tl.where(unsettled, exact, top << shift)
    label = (value > last_train).to(tl.uint8) + (value > last_val).to(tl.uint8)
    tl.store(tops + at, label, at < count)


@triton.jit
def _count_labels(
    labels: tl.tensor, counts: tl.tensor, count: tl.tensor, block: tl.constexpr
) -> None:
    at = _places(block)
    label = tl.load(labels + at, at < count, other=3)
    for split in tl.static_range(3):
        place = counts + split * tl.num_programs(0) + tl.program_id(0)
        tl.store(place, tl.sum((label == split).to(tl.int32)))


@triton.jit
def _scatter(
    values: tl.tensor,
    labels: tl.tensor,
    starts: tl.tensor,
    output: tl.tensor,
    count: tl.tensor,
    block: tl.constexpr,
) -> None:
    at = _places(block)
    label = tl.load(labels + at, at < count, other=3)
    target = tl.zeros_like(at)
    for split in tl.static_range(3):
        start = tl.load(starts + split * tl.num_programs(0) + tl.program_id(0))
        before = tl.cumsum((label == split).to(tl.int32), 0) - 1
        target = tl.where(label == split, start + before, target)
    tl.store(output + target, tl.load(values + at, at < count), at < count)


def _blocks(values: Tensor) -> int:
    return triton.cdiv(len(values), BLOCK)


def _launch(kernel: Any, values: Tensor, *arguments: Any, **constants: int) -> None:
    with torch.cuda.device_of(values):  # Triton launches on the current device
        kernel[(_blocks(values),)](values, *arguments, len(values), block=BLOCK, **constants)


def hashes(keys: Tensor, salt: int) -> Tensor:
    result = torch.empty_like(keys)
    _launch(_hash_all, keys, result, salt)
    return result


def top_bytes(keys: Tensor, salt: int, shift: int) -> tuple[Tensor, int, int]:
    tops, ends = torch.empty_like(keys, dtype=torch.uint8), keys.new_empty(2 * _blocks(keys))
    _launch(_top_bytes, keys, tops, ends, salt, shift=shift)
    least, greatest = torch.stack(ends.aminmax()).tolist()
    return tops, least, greatest


def settle(keys: Tensor, salt: int, shift: int, last: tuple[int, int], tops: Tensor) -> None:
    _launch(_settle, keys, tops, salt, *last, shift=shift)


def by_label(values: Tensor, labels: Tensor) -> list[Tensor]:
    counts = labels.new_empty((3, _blocks(values)), dtype=torch.int64)
    _launch(_count_labels, labels, counts)
    output = torch.empty_like(values)
    starts = counts.flatten().cumsum(0).view_as(counts) - counts
    _launch(_scatter, values, labels, starts, output)
    return list(output.tensor_split(starts[1:, 0].tolist()))
