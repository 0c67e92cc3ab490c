"""What the ranks say of single nodes, in words and tables."""

from collections.abc import Iterable, Sequence
from typing import Any

from markupsafe import Markup

from shardviz.display import Section, markup, palette
from shardviz.splits.model.rule import SPLITS
from shardviz.splits.report import SplitReport
from shardviz.splits.report.findings import disagreement, noun, ranks_by_split, some_ranks
from shardviz.splits.report.lookup import locate, members_of
from shardviz.splits.view.sample import Claim, NodeSample, is_leak
from shardviz.text import counted, shorten

COLOURS = {split: palette.colour(index) for index, split in enumerate(SPLITS)}
MOST_COLUMNS = 6  # in a larger world, ranks are listed by split

RULES = {
    "sorted": "Under “sorted”, each rank orders its own nodes by hash and holds out the last ones. "
    "Ranks have different nodes, so each has different thresholds.",
    "gigl": "Under “gigl”, the ranks first agree on the range of all hashes, so they all have "
    "the same thresholds.",
    "stable": "Under “stable”, the thresholds are fixed, so a node's split depends only on its id.",
}


def colours(splits: Iterable[str]) -> dict[str, str]:
    """Train, val and test keep their colours under any name that starts so; others get the rest."""
    found: dict[str, str] = {}
    for split in dict.fromkeys(splits):
        usual = [colour for name, colour in COLOURS.items() if split.lower().startswith(name)]
        free = [
            one for one in (*usual, *palette.SERIES[len(SPLITS) :]) if one not in found.values()
        ]
        found[split] = free[0] if free else palette.colour(len(found))
    return found


def sides(ranks: Sequence[int], splits: Sequence[str], hues: dict[str, str] = COLOURS) -> Markup:
    """Each split as a chip, with the ranks that chose it."""
    parts = (
        markup.join([markup.chip(shorten(split), hues[split]), "on", some_ranks(holders)])
        for split, holders in ranks_by_split(ranks, splits).items()
    )
    return markup.join(parts, " but ")


def _sides(claims: Sequence[Claim]) -> Markup:
    return sides([claim.rank for claim in claims], [claim.split for claim in claims])


def hover(kind: str, node: Any, claims: Sequence[Claim]) -> str:
    row = {"ranks": [claim.rank for claim in claims], "splits": [claim.split for claim in claims]}
    return f"{kind} {shorten(str(node))}\n{disagreement(row) or 'in no split'}"


def _named(sample: NodeSample, node: Any) -> Markup:
    return markup.strong(sample.noun[0].upper(), sample.noun[1:], " ", shorten(str(node)))


def story(sample: NodeSample) -> Section:
    """The rule in a sentence, and what it did to one node."""
    rule = RULES[sample.report.facts.method]
    if not sample.about.shared:
        rule += f" No {sample.noun} is on more than one rank, so none can leak."
    if not sample.examples or not sample.about.shared:
        return Section("", markup.paragraph(rule), wide=True)
    node = sample.examples[0]
    claims = sample.claims[node]
    splits = {claim.split for claim in claims}
    if len(splits) == 1:
        moral, colour = "Every rank that holds it says the same.", palette.GREEN
    elif "train" in splits:
        moral, colour = "The model is scored on a node that it trained on.", palette.ALERT
    else:
        moral, colour = "The model is tested on a node that it was tuned on.", palette.ALERT
    example = markup.paragraph(_named(sample, node), " is ", _sides(claims), f". {moral}")
    return Section("", markup.marked(markup.paragraph(rule), example, colour=colour), wide=True)


def _mark(claims: list[Claim]) -> Markup:
    if is_leak(claims):
        return markup.styled("b", f"color:{palette.ALERT};white-space:nowrap", "✕ leak")
    return markup.styled("span", f"color:{palette.GREEN};white-space:nowrap", "✓ agreed")


def table(sample: NodeSample, most: int | None = None) -> list[Section]:
    """What each rank says of a few shared nodes."""
    title, ranks = "What each rank says", sample.report.origin.ranks
    nodes = sample.examples[:most]
    if not nodes:
        return []
    header = [f"rank {rank}" for rank in range(ranks)] if ranks <= MOST_COLUMNS else ["split"]
    rows = []
    for node in nodes:
        claims = sample.claims[node]
        chips = {rank: markup.chip(split, COLOURS[split]) for rank, split, _ in claims}
        cells = [_sides(claims)] if ranks > MOST_COLUMNS else map(chips.get, range(ranks))
        rows.append([markup.code(shorten(str(node))), *cells, _mark(claims)])
    shared, conflicts = counted(sample.about.shared, sample.noun), sample.about.conflicts
    outcome = (
        f"{conflicts:,} in conflict; see report.conflicts" if conflicts else "none in conflict"
    )
    note = f"{len(nodes)} shown. Ranks share {shared}, with {outcome}."
    return [Section(title, markup.table([shorten(sample.type), *header, ""], rows), note=note)]


def _how_often(sample: NodeSample, node: Any, holders: int) -> str:
    report = sample.report
    ranks = f"{holders:,} of {counted(report.origin.ranks, 'rank')}"
    if "occurrences" not in report.frames:  # the first format lacks them
        return f"It is on {ranks}."
    rows = members_of(report.facts, report.frames["occurrences"], sample.type)
    count = int(rows["count"][rows["node"] == node].sum())
    return f"It comes up {counted(count, 'time')} among the ids that are split, on {ranks}."


def looked_up(sample: NodeSample, node: Any) -> Section:
    if claims := sample.claims.get(node):
        words = markup.join([" is ", _sides(claims), ". ", _mark(claims)], "")
        words += markup.paragraph(_how_often(sample, node, len(claims)))
    else:
        report = sample.report
        row = locate(
            report.facts, report.members, report._call, [node], sample.type, ask=False
        ).iloc[0]
        is_absent = row["ranks"] is not None or report._call is not None
        words = markup.text(" is on no rank." if is_absent else " is not in this report's sample.")
        if row["split"]:
            chip = markup.chip(row["split"], COLOURS[row["split"]])
            words += markup.join([" By its hash it belongs in ", chip, "."], "")
    return Section("", markup.marked(_named(sample, node), words, colour=palette.BLUE), wide=True)


def of_rank(report: SplitReport, rank: int) -> Section:
    """The conflicts that one rank takes part in."""
    own = report.counts[report.counts["rank"] == rank]
    shared, total = int(own["shared"].sum()), int(own["conflicts"].sum())
    text = f"Rank {rank} shares {counted(shared, 'node')} with other ranks"
    if not total:
        return Section(
            "Conflicts", markup.paragraph(text, ", and agrees on all." if shared else ".")
        )
    rows = (
        [f"{noun(name)} {shorten(str(node))}", sides(ranks, splits)]
        for name, node, ranks, splits in report.conflicts.head(5000).itertuples(index=False)
        if rank in ranks
    )
    lead = markup.paragraph(f"{text}, and disagrees on {total:,}.")
    return Section("Conflicts", lead + markup.table([], rows, most=5, total=total))
