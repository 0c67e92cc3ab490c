"""The view of a buckets report."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from shardviz import display as d
from shardviz.buckets.model.balance import times
from shardviz.buckets.report import BucketReport
from shardviz.buckets.report.frames import BucketData
from shardviz.buckets.suggestions.fixes import FIXES
from shardviz.buckets.suggestions.suggestion import SCORING, Suggestion, Suggestions
from shardviz.buckets.view import panels
from shardviz.buckets.view.panels import NOUNS
from shardviz.display import markup, palette
from shardviz.errors import InputError

MOST_COLOURED = len(palette.SERIES) - 1  # the last colour is kept for any other chosen table
MOST_ROWS = 8
LONGEST_CODE = 4000
HEADERS = {"floor": "lower bound"}


class BucketView(d.View[BucketReport]):
    title = "Buckets"

    def controls(self, state: d.State) -> Sequence[d.Control]:
        names = self._data.worst_first["table"].tolist()
        controls: list[d.Control] = [d.Choice("table", "table", names[0], {n: n for n in names})]
        if self._has_ids:
            controls.append(d.Choice("count", "ids", "ids", {"all": "ids", "unique": "unique_ids"}))
        controls.append(d.Entry("world_size", "world size", str(self.ranks), reruns=True, width=80))
        counts = {table.buckets for table in self.report.layout.tables} - {None}
        if counts:
            value = str(counts.pop()) if len(counts) == 1 else ""
            entry = d.Entry(
                "buckets", "buckets", value, reruns=True, placeholder="as given", width=80
            )
            controls.append(entry)
        if self._suggestions:
            options = {
                f"{one.name} ({times(one.imbalance)})": one.name for one in self._suggestions
            }
            controls.append(d.Choice("suggestion", "suggestion", "", {"none": "", **options}))
        return [*controls, d.Entry("find", "look up", "", placeholder="an id", width=150)]

    def changes(self, edits: Mapping[str, Any]) -> Mapping[str, Any]:
        return {name: _number(text) if text.strip() else None for name, text in edits.items()}

    def blocks(self, state: d.State) -> Sequence[d.Block]:
        data, rank, name = self._data, state["rank"], state["table"]
        count = state.get("count", "ids")
        colours = self._colours | {name: self._colours.get(name, palette.SERIES[-1])}
        chosen = next((s for s in self._suggestions if s.name == state.get("suggestion")), None)
        blocks: list[d.Block] = []
        if state["find"].strip():
            blocks.append(self._found(name, _number(state["find"])))
        if chosen:
            blocks += self._suggestion(chosen, name, colours[name], rank)
        blocks += [
            self._loads(colours, count, rank),
            panels.bucket_strips(data, colours, count, rank),
        ]
        if len(data.rows_of("slices", name)):
            blocks.append(panels.along_rows(data, name, colours[name], count, rank))
        if (data.rows_of("hot_ids", name)["count"] > 1).any():
            blocks.append(panels.hot_ids(data, name, colours[name]))
        blocks += [panels.traffic(data, rank), self._steps, self._holdings(rank)]
        if self._suggestions:
            table = self._suggestions._table(self._suggestions.index(chosen) if chosen else None)
            note = f"{self._suggestions._today()} {SCORING}"
            blocks.append(d.Section("What would be better", table, note=note, wide=True))
        return blocks

    def card(self) -> Sequence[d.Block]:
        return [self._loads(self._colours, "ids", None), self._tables(), *self._best_fix()]

    def rank_page(self, rank: int) -> Sequence[d.Block]:
        return [self._holdings(rank), panels.bucket_strips(self._data, self._colours, "ids", rank)]

    def notable_ranks(self) -> Sequence[int]:
        busiest = self._data.worst_first["busiest_rank"].head(MOST_ROWS).tolist()
        return [*busiest, int(self._data.by_rank("ids").sum(0).argmax())]

    @cached_property
    def _data(self) -> BucketData:
        return BucketData(self.report.facts, self.report.frames, self.report.origin.ranks)

    @property
    def _has_ids(self) -> bool:
        return not self.report.facts.loads_only

    @cached_property
    def _suggestions(self) -> Suggestions:
        return self.report.suggest() if self._has_ids else Suggestions()

    @cached_property
    def _steps(self) -> d.Panel:
        return panels.steps(self._data)

    @cached_property
    def _colours(self) -> dict[str, str]:
        """The worst table and those with the most ids, in the layout's order."""
        summary = self.report.summary
        largest = summary["ids"].sort_values(ascending=False, kind="stable").index
        places = list(dict.fromkeys([self._data.worst_first.index[0], *largest]))[:MOST_COLOURED]
        return {name: palette.colour(i) for i, name in enumerate(summary["table"][sorted(places)])}

    def _loads(self, colours: Mapping[str, str], count: str, rank: int | None) -> d.Panel:
        loads, names = self._data.by_rank(count), self.report.summary["table"]
        shown = names.isin(list(colours)).to_numpy()
        series = dict(zip(names[shown], loads[shown], strict=True))
        rest = d.counted(int((~shown).sum()), "other table")
        if not shown.all():
            series[rest] = loads[~shown].sum(0)
        colours = {rest: palette.MUTED, **colours}
        return d.rank_bars(
            f"{NOUNS[count].capitalize()} per rank", series, rank=rank, colours=colours
        )

    def _tables(self) -> d.Section:
        summary = self._data.worst_first
        columns = [name for name in ("ids", "unique_ids", "busiest_rank") if name in summary]
        ratios = [name for name in ("imbalance", "floor") if name in summary]
        rows = [
            [
                self._named(row["table"]),
                *map(row.get, columns),
                *(times(row[one]) for one in ratios),
            ]
            for row in summary.head(MOST_ROWS).to_dict("records")
        ]
        header = [
            "table",
            *(HEADERS.get(name, name.replace("_", " ")) for name in columns + ratios),
        ]
        table = markup.table(header, rows, total=len(summary), right=range(1, len(header)))
        note = "Imbalance is max/mean ids per rank."
        note += " The hottest id sets the lower bound." * self._has_ids
        if len(summary) > 1:
            note += f" All tables together: {times(self.report.total_imbalance)}."
        return d.Section("", table, note=note, wide=True)

    def _best_fix(self) -> list[d.Block]:
        """The best suggestion that works in stock TorchRec."""
        best = next((one for one in self._suggestions if one.stock_torchrec), None)
        if best is None or best.imbalance >= best.before or self._suggestions.unfitted:
            return []
        scores = f"{times(best.imbalance)} on held-out rows"
        scores += f", {times(best.latest_imbalance)} on the latest"
        fix = f" \u2009{FIXES[best.name].title}: {scores}. See suggest()."
        words = markup.strong("✓ in stock TorchRec"), fix
        return [d.Section("", markup.marked(*words, colour=palette.GREEN), wide=True)]

    def _named(self, name: str) -> Any:
        return markup.chip(d.shorten(name, 40), self._colours.get(name, palette.MUTED))

    def _holdings(self, rank: int) -> d.Section:
        own = self.report.loads.iloc[rank :: self.ranks]
        own = own.assign(share=own["ids"] * self.ranks / self.report.summary["ids"].clip(1).values)
        counts = [name for name in ("ids", "unique_ids", "rows") if name in own]
        sizes = [name for name in ("memory_bytes", "output_bytes") if own[name].notna().any()]
        rows = [
            [
                self._named(row["table"]),
                times(row["share"]),
                *map(row.get, counts),
                *(None if np.isnan(row[one]) else d.byte_size(row[one]) for one in sizes),
            ]
            for row in own.nlargest(MOST_ROWS, "ids").to_dict("records")
        ]
        words = (name.removesuffix("_bytes").replace("_", " ") for name in counts + sizes)
        header = ["table", "of its share", *words]
        table = markup.table(header, rows, total=len(own), right=range(1, len(header)))
        note = "Memory is of the weights alone; output is over all steps." if sizes else ""
        return d.Section(f"On rank {rank}", table, note=note, wide=True)

    def _found(self, name: str, id_: int) -> d.Section:
        place = self.report.layout.locate(name, [id_]).to_dict("records")[0]
        words = f"Id {id_} of {d.shorten(name)} goes to rank {place['rank']} as {place['local_id']}"
        words += (
            f", in bucket {place['bucket']}." if place["bucket"] >= 0 else ". It is out of range."
        )
        hot = self._data.rows_of("hot_ids", name)
        counts = dict(zip(map(int, hot["id"].tolist()), hot["count"].tolist(), strict=True))
        if id_ in counts:
            words += f" It is looked up {d.counted(counts[id_], 'time')}."
        return d.Section("", markup.marked(words), wide=True)

    def _suggestion(self, chosen: Suggestion, name: str, colour: str, rank: int) -> list[d.Block]:
        words = [markup.strong(chosen._verdict()), markup.paragraph(chosen._terms())]
        blocks: list[d.Block] = [d.Section("", markup.join(words), wide=True)]
        if name in chosen._trials:
            candidates = self._data.candidates[name]
            blocks += panels.before_and_after(name, colour, candidates, chosen.name, rank)
        else:
            changed = d.listed(map(d.shorten, chosen._trials))
            note = f"It leaves {d.shorten(name)} as it is. Choose {changed} to see its effect."
            blocks.append(d.Section("", markup.faint(note), wide=True))
        code = chosen.code
        note = "Cut short; the suggestion's .code has all of it." * (len(code) > LONGEST_CODE)
        lines = markup.code_block(code[:LONGEST_CODE])
        return [*blocks, d.Section("In your pipeline", lines, note=note, wide=True)]


def _number(text: str) -> int:
    digits = text.strip().replace(",", "").lower()
    try:
        return int(digits, 16 if digits.startswith("0x") else 10)
    except ValueError:
        raise InputError(
            f"{d.shorten(text)!r} is not a whole number. Type one, such as 64."
        ) from None
