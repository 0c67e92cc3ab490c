"""The suggestions for a whole planned model, from what the search found."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from shardviz.buckets.model.balance import HELD_OUT, LATEST, times
from shardviz.buckets.model.candidates import CandidateFix
from shardviz.buckets.model.plans import PlanSetup
from shardviz.buckets.model.tables import Table
from shardviz.buckets.suggestions.constraints import Pooling, planner_code
from shardviz.buckets.suggestions.fixes import FIXES, RESHARDINGS
from shardviz.buckets.suggestions.search import LEAST_GAIN, PlanFix, Scored
from shardviz.buckets.suggestions.suggestion import NOT_STOCK, PlanChange, Suggestion, Suggestions
from shardviz.text import byte_size, listed, shorten


def plan_suggestions(
    plans: Sequence[Scored], setup: PlanSetup, pooling: Pooling, only: str | None = None
) -> Suggestions:
    """`plans` starts with today's. A score is the busiest rank's load over today's mean.

    With `only`, just those that give that table another type or apply a fix to it.
    """
    (today, today_loads), *others = plans
    world, means = today_loads.shape[1], today_loads.mean(1)

    def scores(loads: np.ndarray) -> list[float]:
        return np.divide(loads.max(1), means, out=np.ones(3), where=means > 0).round(2).tolist()

    before, ranked = scores(today_loads), []
    for plan, loads in others:
        after = scores(loads)
        if after[HELD_OUT] > before[HELD_OUT] or times(after[HELD_OUT]) == times(before[HELD_OUT]):
            continue
        tables, fix = {table.name: table for table in plan.tables}, FIXES.get(plan.fix)
        if only and only not in (*plan.changed, *(one.name for one in _retyped(today, plan))):
            continue
        pooled = any(tables[name].pooled for name in plan.changed)
        is_stock = fix is None or (fix.stock_pooled if pooled else fix.stock_sequence)
        is_replanned = fix is None or fix.stock_pooled
        change = PlanChange(
            title=_title(plan),
            how=" ".join(_how(today, plan, is_replanned)),
            fix=plan.fix,
            code=planner_code(plan.tables, world, setup, pooling) if is_replanned else "",
            before=today_loads[HELD_OUT],
            after=loads[HELD_OUT],
            output_bytes=plan.output_bytes,
            memory_bytes=plan.memory_bytes,
        )
        suggestion = Suggestion(
            plan.name,
            imbalance=after[HELD_OUT],
            before=before[HELD_OUT],
            latest_imbalance=after[LATEST],
            floor=np.nan,
            tables=plan.tables,
            stock_torchrec=is_stock,
            changes_checkpoints=fix is not None and fix.changes_checkpoints,
            _trials={
                name: CandidateFix(
                    tables[name], loads, plan.remaps.get(name), plan.replicated.get(name, ())
                )
                for name in plan.changed
            },
            table=plan.table,
            table_before=today.table,
            latest_before=before[LATEST],
            _hash_sizes={one.name: one.rows for one in today.tables if one.name in setup.hashed},
            _plan=change,
        )
        handicap = (1 if is_stock else NOT_STOCK) * LEAST_GAIN ** bool(plan.resharding and fix)
        ranked.append((after[HELD_OUT] * handicap, suggestion))
    return Suggestions(one for _, one in sorted(ranked, key=lambda entry: entry[0]))


def _title(plan: PlanFix) -> str:
    titles = [FIXES[plan.fix].title] if plan.fix else []
    titles = [RESHARDINGS[plan.resharding], *map(str.lower, titles)] if plan.resharding else titles
    return " + ".join(titles)


def _retyped(today: PlanFix, plan: PlanFix) -> Iterator[Table]:
    for old, new in zip(today.tables, plan.tables, strict=True):
        if (old.sharding or "row_wise") != (new.sharding or "row_wise"):
            yield new


def _how(today: PlanFix, plan: PlanFix, is_replanned: bool) -> list[str]:
    retyped = defaultdict(list)
    for table in _retyped(today, plan):
        retyped[table.sharding].append(shorten(table.name))
    words = [
        f"{listed(names, 3)} {'becomes' if len(names) == 1 else 'become'} {sharding}."
        for sharding, names in retyped.items()
    ]
    if plan.fix:
        words.append(
            f"{FIXES[plan.fix].how} It applies to {listed(map(shorten, plan.changed), 3)}."
        )
    for what, old_size, new_size in (
        ("output", today.output_bytes, plan.output_bytes),
        ("weights", today.memory_bytes, plan.memory_bytes),
    ):
        if old_size and new_size and abs(new_size / old_size - 1) > 0.05:
            sizes = f"from {byte_size(old_size)} to {byte_size(new_size)}"
            words.append(f"The most {what} on one rank: {sizes}.")
    if plan.by_planner:
        words.append("It is scored on the ranks that TorchRec's planner gives these constraints.")
    elif is_replanned:
        words.append("It is scored on the ranks in its .tables; a planner may choose others.")
    return words
