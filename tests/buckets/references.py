"""Random layouts and batches, and what FBGEMM and TorchRec make of them."""

import os

import numpy as np
import torch

from shardviz.buckets import Layout, Table

CASES = int(os.environ.get("SHARDVIZ_TEST_CASES", 300))


def random_layout(random, world, *, managed=False, narrow=False):
    """Ordinary and virtual tables, or managed ones. `narrow` ones suit int32 ids."""
    tables, even = [], random.random() < 0.4
    for index in range(random.integers(1, 5)):
        scale = int(random.choice([3, 40, 5000] if narrow else [3, 40, 5000, 2**33, 2**50]))
        size = int(random.integers(1, scale))
        buckets = world * int(random.integers(1, 4)) + (0 if even else int(random.integers(world)))
        options = {"features": [f"f{index}_{one}" for one in range(random.integers(1, 3))]}
        if managed:
            size *= random.random() < 0.7
            options |= {"kind": "managed", "buckets": buckets}
        elif random.random() < 0.5:
            size *= buckets
            options |= {"kind": "virtual", "buckets": buckets}
        tables.append(Table(f"t{index}", size, **options))
    return Layout(tables, world)


def random_ids(random, table, count, dtype=np.int64):
    """Ids in the table, at its edges, past its end, and negative."""
    rows, limits = table.rows or 1000, np.iinfo(dtype)
    kinds = [
        random.integers(0, rows, count),
        random.integers(0, rows, count),
        rows + random.integers(-3, 40, count),
        -(-rows // (table.buckets or 4)) * random.integers(0, 9, count) - random.integers(2),
        random.integers(limits.min, limits.max, count, endpoint=True),
    ]
    return np.choose(random.integers(0, len(kinds), count), kinds).astype(dtype)


def random_batch(random, layout, sizes, dtype=np.int64):
    """Lengths and ids, for a batch size a feature."""
    tables = [table for table in layout.tables for _ in table.features]
    longest = int(random.choice([1, 2, 6]))
    lengths = [random.integers(0, longest + 1, size) for size in sizes]
    ids = [
        random_ids(random, table, own.sum(), dtype)
        for table, own in zip(tables, lengths, strict=True)
    ]
    return torch.tensor(np.concatenate(lengths).astype(dtype)), torch.tensor(np.concatenate(ids))


def torchrec_dist(layout, group, **options):
    """TorchRec's input distribution, given what its shardings give it."""
    from torchrec.distributed.sharding.rw_sharding import RwSparseFeaturesDist

    tables = [table for table in layout.tables for _ in table.features]
    buckets = [table.buckets or layout.world_size for table in tables]
    if tables[0].kind == "managed":
        sizes = [100 * count for count in buckets]
        given = {"feature_total_num_buckets": buckets, "zch_sizes": sizes}
        given["keep_original_indices"] = True
    else:
        given = {"virtual_table_feature_num_buckets": buckets}
    rows = [table.rows for table in tables]
    return RwSparseFeaturesDist(group, len(tables), rows, **given | options)


def fbgemm_arguments(layout):
    """Block sizes and boundaries, worked out from the tables as TorchRec documents them."""
    tables, world = [table for table in layout.tables for _ in table.features], layout.world_size
    counts = [table.buckets or world for table in tables]
    managed, uneven = tables[0].kind == "managed", any(count % world for count in counts)
    parts = counts if managed or uneven else [world] * len(tables)
    blocks = [-(-table.rows // part) for table, part in zip(tables, parts, strict=True)]
    arguments = {"block_sizes": torch.tensor(blocks), "my_size": world, "keep_orig_idx": managed}
    if managed:
        arguments["total_num_blocks"] = torch.tensor(counts)
    if uneven:
        arguments["block_bucketize_pos"] = [
            torch.tensor([0, *(count // world + (rank < count % world) for rank in range(world))])
            .cumsum(0)
            .mul(block or 100)
            for count, block in zip(counts, blocks, strict=True)
        ]
    return arguments


def fbgemm(lengths, ids, arguments, *, weights=None, batch_sizes=None, traced=False):
    """Lengths, ids, weights, positions and the inverse permutation."""

    def typed(value):
        if isinstance(value, list):
            return [typed(one) for one in value]
        return value.to(ids.dtype) if isinstance(value, torch.Tensor) else value

    arguments = {name: typed(value) for name, value in arguments.items()}
    if batch_sizes is not None:
        sizes = torch.tensor(batch_sizes, dtype=lengths.dtype)
        arguments |= {"batch_size_per_feature": sizes, "max_B": max(batch_sizes)}
    return torch.ops.fbgemm.block_bucketize_sparse_features(
        lengths, ids, bucketize_pos=traced, sequence=traced, weights=weights, **arguments
    )
