"""The tables of a TorchRec model, sharded or not, read without importing TorchRec."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch

from shardviz.buckets.model.tables import Table, as_table
from shardviz.errors import InputError

IdHash = Callable[[torch.Tensor, int], torch.Tensor]
_COLLISION_MODULES = ("MCHManagedCollisionModule", "HashZchManagedCollisionModule")


@dataclass(frozen=True)
class ModelTable:
    """A table, with what only its module knows."""

    table: Table
    collection: Any
    id_hash: IdHash | None = None
    has_processor: bool = False  # of its features, which rules out splitting its rows
    deduplicates: bool = False


def is_a(value: Any, name: str) -> bool:
    """Whether it is of TorchRec's class of this name, or of a subclass."""
    return any(one.__name__ == name for one in type(value).__mro__)


def model_tables(model: torch.nn.Module) -> list[ModelTable]:
    """A name that several collections use is given its module's path in front."""
    if is_a(model, "DMPCollection"):
        raise InputError(
            "A DMPCollection replicates its shards over groups of ranks, which shardviz does not "
            "model. Pass the unsharded model and the plan of one sharding group."
        )
    root = model.module if is_a(model, "DistributedModelParallel") else model
    found = list(_walk(root, "", False, set()))
    if not found:
        raise InputError(
            f"{type(model).__name__} holds no EmbeddingBagCollection or EmbeddingCollection. "
            "Pass a TorchRec model, its configs, or sv.buckets.Table(name, rows=...)."
        )
    uses = Counter(one.table.name for one in found)
    return [
        replace(one, table=replace(one.table, name=f"{one.table.module}.{one.table.name}"))
        if uses[one.table.name] > 1
        else one
        for one in found
    ]


def _walk(module: Any, path: str, has_processor: bool, seen: set[int]) -> Iterator[ModelTable]:
    if id(module) in seen:
        return
    seen.add(id(module))
    if hasattr(module, "_managed_collision_collection"):
        collisions, collection = module._managed_collision_collection, module._embedding_module
        for config in _configs(collection):
            table, id_hash = _managed(as_table(config), collisions)
            deduplicates = getattr(collisions, "_use_index_dedup", False)
            yield ModelTable(replace(table, module=path), collection, id_hash, False, deduplicates)
    elif hasattr(module, "_managed_collision_modules"):
        raise InputError(
            f"The ManagedCollisionCollection {path!r} is not joined to a collection of tables, so "
            "the ids that they get are unknown. Pass a ManagedCollisionEmbeddingBagCollection, or "
            "the tables alone with the remapped ids."
        )
    elif configs := _configs(module):
        deduplicates = getattr(module, "_use_index_dedup", False)
        for config in configs:
            table = replace(as_table(config), module=path)
            yield ModelTable(table, module, None, has_processor, deduplicates)
    else:
        has_processor |= "FeatureProcessed" in type(module).__name__
        for name, child in module.named_children():
            yield from _walk(child, f"{path}.{name}".lstrip("."), has_processor, seen)


def _configs(module: Any) -> list[Any]:
    if not any(one.__module__.startswith("torchrec.") for one in type(module).__mro__):
        return []  # a user's wrapper may keep configs under the same name
    return getattr(module, "_embedding_bag_configs", getattr(module, "_embedding_configs", []))


def _managed(table: Table, collisions: Any) -> tuple[Table, IdHash | None]:
    """The module decides the routing; its config gives only the number of slots."""
    module = collisions._managed_collision_modules[table.name]
    hashing = next(one for one in type(module).__mro__ if "preprocess" in vars(one))
    if hashing.__name__ not in _COLLISION_MODULES:
        raise InputError(
            f"Table {table.name!r} has a {type(module).__name__}, whose routing shardviz does not "
            'know. Describe it as Table(name, input_hash_size, kind="managed", buckets=..., '
            "slots=...), and pass its ids as they are after its preprocess()."
        )
    # A sharded MCH module has one bucket a rank, whatever it was given.
    buckets = None if is_a(module, "MCHManagedCollisionModule") else module.buckets()
    rows, slots = module.input_size(), table.rows
    id_hash = getattr(module, "_input_hash_func", None) if collisions.need_preprocess else None
    return replace(table, kind="managed", rows=rows, buckets=buckets, slots=slots), id_hash


@contextmanager
def one_bucket_a_rank(model: torch.nn.Module, world_size: int) -> Iterator[None]:
    """TorchRec's planner refuses an MCH module's default of one bucket, which sharding replaces."""
    modules: list[Any] = [one for one in model.modules() if is_a(one, "MCHManagedCollisionModule")]
    given = [module._buckets for module in modules]
    try:
        for module in modules:
            module._buckets = world_size
        yield
    finally:
        for module, buckets in zip(modules, given, strict=True):
            module._buckets = buckets


def hashed(table: Table, id_hash: IdHash, ids: torch.Tensor) -> torch.Tensor:
    """The ids as a managed table's module routes them."""
    result = id_hash(ids.clone(), table.rows)  # it may work in place
    if not torch.is_tensor(result) or result.shape != ids.shape or result.is_floating_point():
        raise InputError(
            f"The input_hash_func of {table.name!r} gave {result!r:.60} for {len(ids):,} ids. "
            "It must give a tensor with one integer for each."
        )
    return result.long().contiguous()
