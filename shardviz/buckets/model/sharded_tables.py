"""Whatever was passed as tables, model and plan, as tables that know their sharding."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from shardviz.buckets.model import planner
from shardviz.buckets.model.modules import IdHash, ModelTable, is_a, model_tables, one_bucket_a_rank
from shardviz.buckets.model.plans import (
    CPU_SHARDINGS,
    PlanSetup,
    host_size,
    plan_entries,
    plan_world,
    planned_table,
    with_plan,
)
from shardviz.buckets.model.tables import Table, as_list, as_table
from shardviz.errors import InputError


@dataclass(frozen=True)
class ShardedTables:
    tables: list[Table]
    world_size: int | None  # None if neither the call nor the plan says
    setup: PlanSetup
    hashes: Mapping[str, IdHash] = field(default_factory=dict)


def live_group(model: Any) -> Any:
    """The process group of a model that is sharded already, or None."""
    return getattr(getattr(model, "_env", None), "process_group", None)


def sharded_tables(
    model: Any, plan: Any, world_size: int | None, ranks_per_host: int | None, batch_size: int
) -> ShardedTables:
    is_module = isinstance(model, torch.nn.Module)
    found = model_tables(model) if is_module else []
    tables = [one.table for one in found] or [as_table(one) for one in as_list(model)]
    setup = PlanSetup(
        ranks_per_host=ranks_per_host,
        allowed={one.table.name: list(CPU_SHARDINGS) for one in found if one.has_processor},
        hashed=[one.table.name for one in found if one.id_hash],
        deduplicated=[one.table.name for one in found if one.deduplicates],
        from_configs=not is_module and not all(isinstance(one, Table) for one in as_list(model)),
    )
    live = _live_world(model, found)
    if live and plan is None:
        plan = _live_plan(model, found)
        world_size = _agreed("The live model", live, world_size)
        setup = replace(setup, ranks_per_host=ranks_per_host or planner.live_host_size(live))
        tables = _with_unsharded_replicated(found, plan)
    if is_a(plan, "EmbeddingPlannerBase"):
        world_size = _agreed("The planner", plan._topology.world_size, world_size)
        setup = planner.planner_setup(plan, tables, setup)
        plan = planner.ask(plan, _plannable(model, is_module and not live))
    elif plan is not None:
        setup = replace(setup, source="plan")
    elif is_module and world_size and any(table.kind != "managed" for table in tables):
        size = ranks_per_host or planner.default_host_size(world_size)
        setup = replace(setup, source="default planner", ranks_per_host=size, batch_size=batch_size)
        with one_bucket_a_rank(model, world_size):
            plan = planner.ask(planner.make_planner(world_size, setup), model)

    entries: dict[str, Any] = {}
    if plan is not None:
        entries = plan_entries([one for one in tables if not (live and one.sharding)], plan)
        world_size, setup = plan_world(entries, world_size), with_plan(setup, entries)
        tables = [planned_table(t, entries[t.name]) if t.name in entries else t for t in tables]
    setup = replace(setup, ranks_per_host=setup.ranks_per_host or host_size(tables, entries))
    hashes = {one.table.name: one.id_hash for one in found if one.id_hash}
    return ShardedTables(tables, world_size, setup, hashes)


def _live_world(model: Any, found: list[ModelTable]) -> int | None:
    modules = (model, *(one.collection for one in found))
    return next((one._env.world_size for one in modules if hasattr(one, "_env")), None)


def _live_plan(model: Any, found: list[ModelTable]) -> Mapping[str, Any]:
    if is_a(model, "DistributedModelParallel"):
        return model.plan.plan
    plans = {one.table.module: getattr(one.collection, "module_sharding_plan", {}) for one in found}
    return {path: plan for path, plan in plans.items() if plan}


def _with_unsharded_replicated(found: list[ModelTable], plan: Mapping[str, Any]) -> list[Table]:
    """A collection that a live model's plan leaves out is whole on every rank."""
    return [
        one.table
        if any(not path or f"{one.table.module}.".startswith(f"{path}.") for path in plan)
        else replace(one.table, sharding="data_parallel")
        for one in found
    ]


def _agreed(whose: str, theirs: int, asked: int | None) -> int:
    if asked not in (None, theirs):
        raise InputError(
            f"{whose} is for {theirs:,} ranks, but world_size={asked}. Leave world_size out, or "
            "pass the unsharded model with no plan to have it planned for that world."
        )
    return theirs


def _plannable(model: Any, is_unsharded: bool) -> torch.nn.Module:
    if not is_unsharded:
        raise InputError(
            "A planner needs the unsharded module, which may be on the meta device. Pass that, or "
            "pass the planner's ShardingPlan as plan=."
        )
    return model
