"""What a plan does to the load, and what was assumed of the plan."""

from collections.abc import Iterator

import numpy as np

from shardviz.buckets.model.balance import percent, times
from shardviz.buckets.report.frames import BucketData
from shardviz.report import Finding
from shardviz.text import amount, counted, listed, name_ranks, shorten

OVERLOADED = 1.25  # times the mean rank's load
MISJUDGED = 2  # times what the planner assumed


def plan_findings(data: BucketData) -> Iterator[Finding]:
    if data.layout._is_planned:
        yield from _overloaded(data)
    yield from _slots(data)
    yield from _sources(data)
    yield from _modules(data)


def _names(names: list[str]) -> str:
    return listed(map(shorten, names), 3)


def _overloaded(data: BucketData) -> Iterator[Finding]:
    loads, rank = data.by_rank(data.unit), data.busiest_rank
    mean = loads.sum() / data.world_size
    if loads[:, rank].sum() <= OVERLOADED * mean:
        return
    index = data.worst_first.index[0]
    table, note = data.layout.tables[index], data.facts.notes[data.layout.tables[index].name]
    ids, planned = (data.by_rank(column)[index] for column in ("ids", "planned_ids"))
    name, holders = shorten(table.name, 60), np.flatnonzero(planned).tolist()
    if loads[index].sum() / max(len(holders), 1) > OVERLOADED * mean:
        even = "even if they shared it evenly, each would have"
        yield Finding(
            "heavy-table",
            "warning",
            f"{name} is {percent(loads[index].sum() / loads.sum())} of all "
            f"{data.unit.replace('_', ' ')}, but is {table.sharding} on {name_ranks(holders)}: "
            f"{even if len(holders) > 1 else 'that alone is'} "
            f"{times(loads[index].sum() / len(holders) / mean)} the mean. Spread it over more "
            "ranks; see suggest().",
        )
    if ids.sum() > MISJUDGED * planned.sum() > 0 and isinstance(note.pooling_factors, list):
        setup = data.facts.setup
        assumed = f"assumed {amount(sum(setup.pooling_factors.get(table.name, [1])))}, so it"
        if setup.source in ("tables", "plan"):  # neither records what its planner was told
            assumed = "assumes 1 unless it is told more, and then"
        yield Finding(
            "pooling-factor",
            "warning",
            f"{name} has {amount(sum(note.pooling_factors))} ids a sample. TorchRec's planner "
            f"{assumed} expects {amount(planned[rank])} of "
            f"them on rank {rank}, which receives {ids[rank]:,}. Give it pooling_factors; "
            "suggest() prints them.",
        )


def _slots(data: BucketData) -> Iterator[Finding]:
    if data.facts.loads_only:
        return
    full = []
    for unique, placement in zip(data.by_rank("unique_ids"), data.placements, strict=True):
        if placement.slots is not None and (unique > placement.slots).any():
            rank = int((unique - placement.slots).argmax())
            full.append((placement.table, rank, unique, placement.slots))
    if full:
        table, rank, unique, slots = full[0]
        spare = int((slots - unique).clip(0).sum())
        fix = "Spread the ids; see suggest()." if unique.sum() <= slots.sum() else "Raise zch_size."
        fix = "Raise zch_size, and spread the ids." if spare and unique.sum() > slots.sum() else fix
        others = [one.name for one, *_ in full[1:]]
        yield Finding(
            "slots-full",
            "warning",
            f"Rank {rank} meets {int(unique[rank]):,} distinct ids of {shorten(table.name, 60)} "
            f"and has {counted(int(slots[rank]), 'slot')}, so ids are evicted or share a row"
            f"{f', while {spare:,} slots of other ranks stay empty' * bool(spare)}. {fix}"
            + f" Also in {_names(others)}."
            * bool(others),
        )


def _sources(data: BucketData) -> Iterator[Finding]:
    setup, layout = data.facts.setup, data.layout
    if assumption := data.assumption:
        fix = "Pass your plan=, or a module and world_size=, or write Table(sharding=...)."
        yield Finding("assumed-row-wise", "info", f"{assumption} {fix}")
    if setup.world_assumed:
        message = f"The plan does not show its world size, so it is taken as {layout.world_size:,}."
        yield Finding("assumed-world-size", "info", f"{message} Pass your job's world_size=.")
    if setup.source == "default planner":
        yield Finding(
            "default-plan",
            "info",
            f"No plan was given, so TorchRec's planner made one for {layout.world_size:,} GPUs of "
            f"its default memory, {setup.ranks_per_host} a host, with batches of "
            f"{setup.batch_size:,} and no constraints. "
            "If your job plans otherwise, pass its plan=.",
        )
    lacking = [table.name for table in layout.tables if not table.dim]
    if (
        lacking
        and len(layout.tables) > 1
        and (layout._is_planned or len(lacking) < len(layout.tables))
    ):
        yield Finding(
            "unknown-dim",
            "info",
            f"The dim of {_names(lacking)} is not known, so ranks are compared by ids, which "
            "overstates narrow shards. Give every table its dim.",
        )
    row_wise = [one.name for one in layout.tables if one.is_row_wise and one.kind == "ordinary"]
    if setup.from_configs and row_wise:
        yield Finding(
            "configs-only",
            "info",
            f"A config does not tell of a managed-collision module, so none is assumed for "
            f"{_names(row_wise)}. If there is one, it decides the routing: pass the module.",
        )


def _modules(data: BucketData) -> Iterator[Finding]:
    setup = data.facts.setup
    if setup.hashed:
        yield Finding(
            "hashed-ids",
            "info",
            f"The ids of {_names(setup.hashed)} pass through input_hash_func before they are "
            "routed, so hot ids, unique ids and rows are those of its results.",
        )
    if setup.deduplicated:
        yield Finding(
            "index-dedup",
            "warning",
            f"The model drops each batch's duplicates of {_names(setup.deduplicated)} "
            "(use_index_dedup), but they are counted here, so its ranks receive fewer. "
            'The suggestion "deduplicate" estimates how many.',
        )
    on_gpu = ("fused", "dense", "quant")
    if off := [name for name, kernel in setup.kernels.items() if kernel not in on_gpu]:
        yield Finding(
            "offloaded-tables",
            "info",
            f"The plan keeps {_names(off)} outside GPU memory ({setup.kernels[off[0]]}), where a "
            "byte takes longer to read. All bytes are weighed alike here, so look at those "
            "tables' ranks too.",
        )
