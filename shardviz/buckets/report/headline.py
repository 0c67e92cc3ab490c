"""The sentence that states a report's result: which rank holds the step back, and for what."""

from shardviz.buckets.model.balance import BALANCED, imbalance, percent, times
from shardviz.buckets.report.frames import BucketData
from shardviz.text import listed, shorten

MOST_NAMED = 3
EXPLAINED = 0.75  # of the busiest rank's excess, by the tables that are named


def bucket_headline(data: BucketData) -> str:
    summary, rank = data.summary, data.busiest_rank
    if not summary["ids"].any():
        return "The rows hold no ids, so no rank receives any"
    loads = data.by_rank(data.unit)
    total = float(imbalance(loads.sum(0)))
    worst = data.worst_first.iloc[0]
    name, noun = shorten(worst["table"], 60), data.unit.replace("_", " ")
    # Without a plan or sizes to weigh tables by, one table's own ratio is the clearer figure.
    by_table = not data.layout._is_planned and (len(summary) == 1 or data.unit == "ids")
    if by_table and summary["imbalance"].max() <= BALANCED:
        which = name if len(summary) == 1 else "any table"
        ratio = times(summary["imbalance"].max())
        return f"The load is even: no rank receives over {ratio} its share of {which}"
    if total <= BALANCED:
        return f"The load is even: no rank receives over {times(total)} its share of all {noun}"
    order = data.worst_first.index.to_numpy()
    excess = (loads[:, rank] - loads.mean(1))[order].clip(0)
    count = int((excess.cumsum() < EXPLAINED * excess.sum()).sum()) + 1
    named = order[:count]
    if by_table and count == 1:
        own = loads[order[0]]
        return f"Rank {rank} receives {times(own[rank] / own.mean())} its share of {name}"
    names = listed((shorten(one, 40) for one in summary["table"][named]), MOST_NAMED)
    share = percent(round(loads[named, rank].sum() / loads[:, rank].sum(), 2) or 0.001)
    return f"Rank {rank} receives {times(total)} its share of {noun}, {share} of them for {names}"
