"""The three rules as their definitions state them, in plain torch and Python."""

import torch
import xxhash

SPLITS = ("train", "val", "test")
ROUNDS = {
    torch.int64: (30, 0xBF58476D1CE4E5B9 - 2**64, 27, 0x94D049BB133111EB - 2**64, 31),
    torch.int32: (16, 0x7FEB352D, 15, 0x846CA68B - 2**32, 16),
}


def hashed(ids):
    first, a, second, b, third = ROUNDS[ids.dtype]
    x = ids + 1
    for _ in range(2):
        x ^= x >> first
        x *= a
        x ^= x >> second
        x *= b
        x ^= x >> third
    return x


def gigl_masks(hashes, val, test, extent=None):
    least, greatest = extent or (hashes.min(), hashes.max())
    u = (hashes - least) / greatest
    is_test = u >= 1 - test
    is_val = (u >= 1 - test - val) & ~is_test
    return ~is_test & ~is_val, is_val, is_test


def gigl(ids, val=0.1, test=0.1):
    return tuple(ids[mask] for mask in gigl_masks(hashed(ids), val, test))


def stable_hash(node, seed):
    key = xxhash.xxh64_intdigest(node.encode()) if isinstance(node, str) else node
    key, before = (torch.tensor([(one + 2**63) % 2**64 - 2**63]) for one in (key, seed - 1))
    return int(hashed(key ^ hashed(before)))


def stable_split(node, val=0.1, test=0.1, seed=0):
    h = stable_hash(node, seed)
    if h >= int((1 - test) * 2**63):
        return "test"
    return "val" if h >= int((1 - test - val) * 2**63) else "train"


def sorted_splits(nodes, val=0.1, test=0.1):
    """One rank's word on each of its nodes."""
    hashes = dict(zip(nodes, hashed(torch.tensor(list(nodes)).long()).tolist(), strict=True))
    falling = sorted(set(hashes.values()), reverse=True)
    n = len(falling)
    names = ["test"] * int(n * test) + ["val"] * int(n * val) + ["train"] * n
    by_hash = dict(zip(falling, names, strict=False))
    return {node: by_hash[value] for node, value in hashes.items()}


def by_node(parts):
    return {node: name for name, part in zip(SPLITS, parts, strict=True) for node in part.tolist()}
