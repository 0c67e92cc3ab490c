"""The tables and sentences of the buckets view."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from shardviz import display as d
from shardviz.buckets.analysis import look_up
from shardviz.buckets.model.balance import percent, times
from shardviz.buckets.on_rank.summary import HOT_IDS
from shardviz.buckets.report import BucketReport
from shardviz.buckets.suggestions import Suggestions
from shardviz.buckets.view.panels import NOUNS, written
from shardviz.display import markup, palette
from shardviz.errors import ShardvizError
from shardviz.text import name_ranks

MOST_ROWS = 8


def _named(name: str, colours: Mapping[str, str]) -> Any:
    return markup.chip(d.shorten(name, 40), colours.get(name, palette.MUTED))


def _table(rows: list[dict[str, Any]], total: int) -> Any:
    header = list(rows[0]) if rows else []
    right = [place for place, name in enumerate(header) if name not in ("table", "sharding")]
    return markup.table(header, [list(row.values()) for row in rows], total=total, right=right)


def tables(report: BucketReport, colours: Mapping[str, str]) -> d.Section:
    """A line a table, starting with those that load the busiest rank most."""
    data = report._data
    summary, loads = data.worst_first, data.by_rank(data.unit)
    is_planned, rows = data.layout._is_planned, []
    for index, one in summary.head(MOST_ROWS - 3 * is_planned).to_dict("index").items():
        row = {"table": _named(one["table"], colours)}
        if is_planned:
            row["sharding"] = one["sharding"]
            row["ids a sample"] = one["pooling_factor"]
            row[f"of all {NOUNS[data.unit]}"] = percent(loads[index].sum() / max(loads.sum(), 1))
            row["most on a rank"] = written(loads[index].max(), data.unit)
            row["busiest rank"] = one["busiest_rank"]
        else:
            counts = (name for name in ("ids", "unique_ids", "busiest_rank") if name in one)
            row |= {name.replace("_", " "): one[name] for name in counts}
        ratios = {"imbalance": "imbalance", "floor": "lower bound"}
        rows.append(row | {word: times(one[name]) for name, word in ratios.items() if name in one})
    note = "Imbalance is max/mean ids " + ("per block of rows." if is_planned else "per rank.")
    note += " The hottest id sets the lower bound." * ("floor" in summary)
    if len(summary) > 1 and not is_planned:
        note += f" All tables together: {times(report.total_imbalance)}."
    return d.Section("", _table(rows, len(summary)), note=note, wide=True)


def holdings(report: BucketReport, colours: Mapping[str, str], rank: int) -> d.Section:
    """The tables that have a shard on one rank."""
    data = report._data
    is_planned, totals = data.layout._is_planned, data.by_rank("ids").sum(1).clip(1)
    own = report.loads.iloc[rank :: data.world_size].reset_index(drop=True)
    own = own[[one.block_on(rank) is not None for one in data.placements]]
    columns = ["ids", "planned_ids", "unique_ids", "slots", "rows"]
    columns += ["lookup_bytes", "memory_bytes", "output_bytes"]
    columns = [name for name in columns if name in own and own[name].notna().any()]
    columns = [name for name in columns if is_planned or name != "planned_ids"]
    rows = []
    for index, one in own.nlargest(MOST_ROWS, data.unit).to_dict("index").items():
        row = {"table": _named(one["table"], colours)}
        if is_planned:
            row["sharding"] = data.layout.tables[index].sharding or "row_wise"
        else:
            row["of its share"] = times(one["ids"] * data.world_size / totals[index])
        for name in columns:
            header = name.removesuffix("_bytes").replace("_", " ").replace("lookup", "lookups")
            row[header] = None if np.isnan(float(one[name])) else written(one[name], name)
        rows.append(row)
    notes = ["Planned ids are what TorchRec's planner assumes."] * ("planned_ids" in columns)
    if "output_bytes" in columns:
        notes.append("Memory is of the weights alone; lookups and output are over all steps.")
    body = _table(rows, len(own)) if rows else markup.faint("It holds no shard of any table.")
    size = data.layout.ranks_per_host
    host = f", host {rank // size}" if size and size < data.world_size else ""
    return d.Section(f"On rank {rank}{host}", body, note=" ".join(notes), wide=True)


def best_fix(suggestions: Suggestions) -> list[d.Block]:
    """The best suggestion that works in stock TorchRec, if it helps where the load is worst."""
    best = next((one for one in suggestions if one.stock_torchrec), None)
    if best is None or suggestions.unfitted or best._worst:
        return []
    words = f" \u2009{best._title}: {best._scores()}. See suggest()."
    marked = markup.marked(markup.strong("✓ in stock TorchRec"), words, colour=palette.GREEN)
    return [d.Section("", marked, wide=True)]


def found(report: BucketReport, name: str, id_: int) -> d.Section:
    """Where an id goes, and how often the data has it."""
    report.layout.locate(name, [id_])  # it refuses what is no id
    words, failure = f"Id {id_} of {d.shorten(name)}", ""
    is_hashed = name in report.facts.setup.hashed
    try:
        routed, count = look_up(report, name, id_)
    except ShardvizError as error:
        routed, count, failure = None if is_hashed else id_, None, str(error).partition("\n")[0]
    if routed is None:
        why = failure or "A saved report does not hold that function."
        return _sentence(f"{words} first goes through the module's input_hash_func. {why}")
    words += f" is hashed to {routed}, which" * is_hashed
    places = report.layout.locate(name, [routed])
    place, placement = places.to_dict("records")[0], report.layout._placement(name)
    if placement.is_replicated:
        words += " is looked up by whichever rank meets it"
    else:
        words += f" goes to {name_ranks(set(places['rank']))} as {place['local_id']}"
    if place["bucket"] < 0:
        words += ". It is out of range"
    elif placement.table.is_row_wise:
        words += f", in bucket {place['bucket']}"
    if count is not None:
        return _sentence(f"{words}. It is looked up {d.counted(count, 'time')}.")
    return _sentence(f"{words}. {failure or _uncounted(report, name)}")


def _uncounted(report: BucketReport, name: str) -> str:
    counts = report._data.rows_of("hot_ids", name)["count"]
    if report.facts.loads_only or report.facts.notes[name].count_error:
        return "Its count needs another pass over the data, which cannot be made from here."
    if len(counts) < HOT_IDS:
        return "It is looked up 0 times."
    most = d.counted(int(counts.min()), "time")
    return f"It is not among the {HOT_IDS} hottest, so it is looked up at most {most}."


def _sentence(words: str) -> d.Section:
    return d.Section("", markup.marked(words), wide=True)
