"""Routing an id log on ranks, and counting what each receives."""

from collections.abc import Mapping
from typing import Any

from shardviz.buckets import on_rank
from shardviz.buckets.model.layout import Layout
from shardviz.buckets.model.tables import MOST_ROWS, Table, as_list, as_table, with_buckets
from shardviz.buckets.on_rank.id_log import IdLog, open_log, repeatable
from shardviz.buckets.report import BucketReport
from shardviz.buckets.report.facts import bucket_facts
from shardviz.buckets.report.frames import bucket_frames
from shardviz.checks import flag, whole
from shardviz.errors import InputError, unknown
from shardviz.report import Invocation
from shardviz.runtime import PerRank, Ranks, Team, team_for

MOST_CELLS = 1 << 23  # buckets and shards of all tables together


def analyze(
    data: Any,
    tables: Any = None,
    *,
    ranks: Ranks = None,
    world_size: int | None = None,
    batch_size: int | None = None,
    buckets: int | Mapping[str, int] | None = None,
    loads_only: bool = False,
    max_unique: int = 20_000_000,
) -> BucketReport:
    """Route every id as TorchRec's row-wise sharding does, and count what each rank receives.

    >>> report = sv.buckets.analyze(range(1000), sv.buckets.Table("item", rows=2000), ranks=4)
    >>> report.headline
    'Rank 0 receives 2.0× its share of item'
    >>> report.loads["ids"].tolist()
    [500, 500, 0, 0]

    Args:
        data: files, a DataFrame or dict with a column of ids or id lists for each feature, one
            array, a `KeyedJaggedTensor` or `(lengths, ids)`, or an iterable of batches.
        tables: `Table`s or TorchRec's configs. By default, an ordinary one for each id column.
        ranks: who does the work: a number of local ranks, a Cluster, or a job's ProcessGroup.
        world_size: the number of ranks that is asked about, by default those that work.
        batch_size: the rows that each rank sends in a step; 1,024 by default.
        buckets: another bucket count, for all tables that have one or by table name.
        loads_only: skip unique ids, hot ids and suggestions, which take most of the time.
        max_unique: the distinct ids that are counted exactly. Past it, they are sampled.
    """
    arguments = dict(locals())
    team = team_for(ranks, data)
    sliced = not (team.in_job or isinstance(data, PerRank))
    with team.checking():
        world = team.world_size(world_size)
        batch_size = None if batch_size is None else whole("batch_size", batch_size, 1, 2**40)
        most = whole("max_unique", max_unique)
        loads_only = flag("loads_only", loads_only)
        data = PerRank(map(repeatable, data)) if isinstance(data, PerRank) else repeatable(data)
        given = None if tables is None else [as_table(table) for table in as_list(tables)]
    arguments |= {"data": data, "tables": given}
    known = _inferred(data, team, sliced) if given is None else given
    with team.checking():
        layout = _layout(_rebucketed(known, buckets), world)
        source = open_log(data, layout.features).select(layout.features) if sliced else data
        shares = team.deal(source, IdLog.part)
    request = on_rank.Request(layout, batch_size, None if loads_only else most, sliced)
    summary = team.run(on_rank.summarize, shares, request, label="Routing ids")[0]
    facts = bucket_facts(summary, request, inferred=given is None)
    frames = bucket_frames(summary, request)
    return BucketReport(facts, frames, team.origin_for(world), Invocation(analyze, arguments))


def _inferred(data: Any, team: Team, sliced: bool) -> list[Table]:
    """An ordinary table for each id column, just large enough."""
    if sliced:
        data = open_log(data, None)
        names = data.integer_names()
        data = data.select(names) if names else IdLog([], batched=True)
    largest: dict[str, int] = {}
    for own in team.run(on_rank.largest_ids, team.deal(data, IdLog.part), label="Sizing tables"):
        largest |= {name: max(id_, largest.get(name, 0)) for name, id_ in own.items()}
    if not largest:
        raise InputError(
            "No column looks like integer ids, so no table can be inferred. Pass "
            "tables=[sv.buckets.Table(column, rows=...)]."
        )
    return [Table(name, min(id_ + 1, MOST_ROWS)) for name, id_ in largest.items()]


def _rebucketed(tables: list[Table], buckets: int | Mapping[str, int] | None) -> list[Table]:
    if buckets is None:
        return tables
    names = [table.name for table in tables if table.buckets]
    if not names:
        raise InputError(
            f"buckets={buckets!r} was given, but no table is virtual or managed. Leave it out."
        )
    counts = buckets if isinstance(buckets, Mapping) else dict.fromkeys(names, buckets)
    for name in counts.keys() - set(names):
        raise unknown("virtual or managed table", name, names)
    return [with_buckets(one, counts[one.name]) if one.name in counts else one for one in tables]


def _layout(tables: list[Table], world_size: int) -> Layout:
    cells = sum(world_size + (table.buckets or world_size) for table in tables)
    if cells > MOST_CELLS:
        raise InputError(
            f"{len(tables):,} tables on {world_size:,} ranks have {cells:,} buckets and shards, "
            f"over the limit of {MOST_CELLS:,}. Analyze fewer tables at a time."
        )
    return Layout(tables, world_size)
