"""CPU kernels that route ids. Ids are unsigned here, and indices too, so numba checks no sign."""

from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import int64, uint64
from numba.extending import intrinsic

from shardviz.buckets.routes import (
    BUCKETS,
    FITTED,
    KEEPS_IDS,
    LIMIT,
    RECIPROCAL,
    ROWS,
    SIZE,
    WORLD,
    WRAPS,
)
from shardviz.compute import kernel

BLOCK = 2048  # ids whose cells are found at a time, within the first cache


def readonly(array: np.ndarray) -> np.ndarray:
    """Numba compiles once for read-only arrays and again for others, so inputs are all one kind."""
    view = array.view()
    view.flags.writeable = False
    return view


def words(ids: torch.Tensor) -> np.ndarray:
    """Contiguous ids as a kernel's input."""
    return readonly(ids.numpy().view(f"u{ids.element_size()}"))


@intrinsic
def _high_product(_: Any, a: Any, b: Any) -> Any:
    """The top 64 bits of a × b."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        wide = ir.IntType(128)
        product = builder.mul(*(builder.zext(argument, wide) for argument in arguments))
        return builder.trunc(builder.lshr(product, wide(64)), ir.IntType(64))

    return uint64(uint64, uint64), generate


@kernel
def find_cells(
    ids: np.ndarray, numbers: np.ndarray, starts: np.ndarray, owners: np.ndarray, cells: np.ndarray
) -> None:
    """`Route.cells`, into `cells`."""
    rows, limit, size, reciprocal = (
        numbers[ROWS],
        numbers[LIMIT],
        numbers[SIZE],
        numbers[RECIPROCAL],
    )
    buckets, world = numbers[BUCKETS], numbers[WORLD]
    quick = uint64(0) if numbers[FITTED] else rows
    for i in range(len(ids)):
        id_ = uint64(ids[i])
        if id_ < quick:
            # Multiplying by the reciprocal gives the quotient or one less.
            bucket = _high_product(id_, reciprocal)
            cells[i] = bucket + uint64(id_ - bucket * size >= size)
        elif id_ < rows:
            low, width = uint64(0), world
            while width > uint64(1):
                half = width >> uint64(1)
                low += half if starts[low + half] <= id_ else uint64(0)
                width -= half
            cells[i] = low
        elif id_ < limit:
            cells[i] = buckets + uint64(owners[id_ // size])
        elif not rows:
            cells[i] = id_ % buckets
        elif numbers[WRAPS]:
            cells[i] = buckets + uint64(owners[id_ % buckets])
        else:
            cells[i] = buckets + id_ % world


@kernel
def count_cells(
    ids: np.ndarray, numbers: np.ndarray, starts: np.ndarray, owners: np.ndarray
) -> np.ndarray:
    """How many ids fall in each cell."""
    # Four counters a cell, so that a run of ids in one cell does not wait on one.
    lanes = np.zeros(4 * len(owners), np.int64)
    cells = np.empty(BLOCK, np.uint32)
    for first in range(0, len(ids), BLOCK):
        block = ids[first : first + BLOCK]
        find_cells(block, numbers, starts, owners, cells)
        for i in range(len(block)):
            lanes[uint64(4) * cells[i] + uint64(i & 3)] += 1
    counts = np.zeros(len(owners), np.int64)
    for lane in range(len(lanes)):
        counts[lane >> 2] += lanes[lane]
    return counts


@kernel
def add_lengths(lengths: np.ndarray, cuts: np.ndarray, totals: np.ndarray) -> tuple[int, int]:
    """The ids in each piece of a batch, into `totals`. Returns bounds on the lengths."""
    least = most = 0
    for piece in range(len(totals)):
        total = 0
        own = lengths[cuts[piece] : cuts[piece + 1]]
        for i in range(len(own)):
            total += own[i]
            least = min(least, own[i])
            most = max(most, own[i])
        totals[piece] = total
    return least, most


@kernel
def find_ranks(
    ids: np.ndarray,
    id_cuts: np.ndarray,
    features: np.ndarray,
    routes: Any,
    ranks: np.ndarray,
    counts: np.ndarray,
) -> None:
    """The rank of every id in some pieces, and `counts[piece, rank]`."""
    numbers, starts, all_owners, offsets = routes
    cells = np.empty(BLOCK, np.uint32)
    for piece in range(len(features)):
        feature, count, stop = features[piece], counts[piece], id_cuts[piece + 1]
        owners = all_owners[offsets[feature] : offsets[feature + 1]]
        for first in range(id_cuts[piece], stop, BLOCK):
            block = ids[first : min(first + BLOCK, stop)]
            found = ranks[first:]
            find_cells(block, numbers[feature], starts[feature], owners, cells)
            for i in range(len(block)):
                rank = owners[cells[i]]
                found[i] = rank
                count[rank] += 1


@kernel
def scatter(
    batch: Any,
    pieces: Any,
    routes: Any,
    cursors: np.ndarray,
    outputs: Any,
) -> None:
    """Write each id at `cursors[piece, rank]`, and count it in its rank's lengths."""
    lengths, ids, ranks = batch
    sample_cuts, id_cuts, features = pieces
    numbers, all_starts, _, _ = routes
    new_lengths, new_ids, permute = outputs
    samples, permutes = uint64(len(lengths)), len(permute) > 0
    for piece in range(len(features)):
        route, starts, cursor = (
            numbers[features[piece]],
            all_starts[features[piece]],
            cursors[piece],
        )
        keeps, world = route[KEEPS_IDS], route[WORLD]
        limit = uint64(0) if keeps else route[LIMIT]
        at = uint64(id_cuts[piece])
        for sample in range(uint64(sample_cuts[piece]), uint64(sample_cuts[piece + 1])):
            stop = at + uint64(lengths[sample])
            while at < stop:
                id_, rank = uint64(ids[at]), uint64(ranks[at])
                place = uint64(cursor[rank])
                cursor[rank] = int64(place) + 1
                if id_ < limit:
                    id_ -= starts[rank]
                elif not keeps:
                    id_ //= world
                new_ids[place] = id_
                new_lengths[rank * samples + sample] += 1
                if permutes:
                    permute[at] = place
                at += uint64(1)


def warm_up() -> None:
    """Compile or load the kernels that an analysis runs."""
    from shardviz.buckets.on_rank import counting

    counting.warm_up()
