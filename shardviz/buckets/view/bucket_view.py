"""The view of a buckets report."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Any

from shardviz import display as d
from shardviz.buckets.model.balance import ALL, HELD_OUT, imbalance, times
from shardviz.buckets.report import BucketReport
from shardviz.buckets.report.frames import BucketData
from shardviz.buckets.report.headline import MOST_NAMED
from shardviz.buckets.suggestions import Suggestion, Suggestions
from shardviz.buckets.view import panels, plan_panels, sections
from shardviz.buckets.view.panels import NOUNS
from shardviz.display import markup, palette
from shardviz.errors import InputError

MOST_COLOURED = len(palette.SERIES) - 1  # the last colour is kept for any other chosen table
LONGEST_CODE = 6000


class BucketView(d.View[BucketReport]):
    title = "Buckets"

    def __init__(self, report: BucketReport) -> None:
        super().__init__(report)
        self._found = cache(partial(sections.found, report))  # a count may read the data again

    def controls(self, state: d.State) -> Sequence[d.Control]:
        names, tables = self._data.worst_first["table"].tolist(), self.report.layout.tables
        controls: list[d.Control] = [d.Choice("table", "table", names[0], {n: n for n in names})]
        units = {noun: unit for unit, noun in NOUNS.items() if unit in self.report.loads}
        if not self.report.layout._has_bytes:
            units = {noun: unit for noun, unit in units.items() if not unit.endswith("_bytes")}
        if len(units) > 1:
            controls.append(d.Choice("count", "unit", self._data.unit, units))
        source = self.report.facts.setup.source
        # A plan is for one world.
        if source == "default planner" or (source == "tables" and not any(t.ranks for t in tables)):
            world = str(self.ranks)
            controls.append(d.Entry("world_size", "world size", world, reruns=True, width=80))
        if counts := {table.buckets for table in tables} - {None}:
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
        unit = state.get("count", "ids")
        colours = self._colours | {name: self._colours.get(name, palette.SERIES[-1])}
        chosen = next((s for s in self._suggestions if s.name == state.get("suggestion")), None)
        blocks: list[d.Block] = []
        if state["find"].strip():
            blocks.append(self._found(name, _number(state["find"])))
        if chosen:
            blocks += self._suggestion(chosen, name, colours[name], rank)
        blocks.append(plan_panels.rank_loads(data, colours, unit, rank))
        if data.layout._is_planned:
            blocks.append(plan_panels.shard_map(data, colours, name, rank))
            blocks.append(plan_panels.table_shards(data, name, colours[name], rank))
        blocks += self._ids(colours, name, "unique_ids" if unit == "unique_ids" else "ids", rank)
        if len(data.hosts) > 1:
            blocks.append(plan_panels.host_loads(data, unit, rank))
        blocks.append(panels.traffic(data, rank))
        if data.facts.steps > 1:
            blocks.append(self._steps)
        blocks.append(sections.holdings(self.report, self._colours, rank))
        if self._suggestions:
            table = self._suggestions._table(self._suggestions.index(chosen) if chosen else None)
            note = self._suggestions._note()
            blocks.append(d.Section("What would be better", table, note=note, wide=True))
        return blocks

    def card(self) -> Sequence[d.Block]:
        return [
            plan_panels.rank_loads(self._data, self._colours, self._data.unit, None),
            sections.tables(self.report, self._colours),
            *sections.best_fix(self._suggestions),
        ]

    def rank_page(self, rank: int) -> Sequence[d.Block]:
        data, colours = self._data, self._colours
        if data.layout._is_planned:
            picture = plan_panels.shard_map(data, colours, data.worst_first["table"].iloc[0], rank)
        else:
            picture = panels.bucket_strips(data, colours, "ids", rank)
        return [sections.holdings(self.report, colours, rank), picture]

    def notable_ranks(self) -> Sequence[int]:
        busiest = self._data.worst_first["busiest_rank"].head(sections.MOST_ROWS).tolist()
        return [self._data.busiest_rank, *busiest]

    @property
    def _data(self) -> BucketData:
        return self.report._data

    @cached_property
    def _suggestions(self) -> Suggestions:
        return Suggestions() if self.report.facts.loads_only else self.report.suggest()

    @cached_property
    def _steps(self) -> d.Panel:
        return panels.steps(self._data)

    @cached_property
    def _colours(self) -> dict[str, str]:
        """The headline's tables and those with the tallest bars, in the layout's order."""
        data = self._data
        heaviest = (-data.by_rank(data.unit).max(1)).argsort(kind="stable").tolist()
        places = list(dict.fromkeys([*data.worst_first.index[:MOST_NAMED], *heaviest]))[
            :MOST_COLOURED
        ]
        names = data.summary["table"][sorted(places)]
        return {name: palette.colour(index) for index, name in enumerate(names)}

    def _ids(self, colours: Mapping[str, str], name: str, count: str, rank: int) -> list[d.Block]:
        """Where in the tables' rows the ids fall."""
        data, layout = self._data, self.report.layout
        blocks: list[d.Block] = []
        if layout._placement(name).slots is not None and not data.facts.loads_only:
            blocks.append(plan_panels.slots(data, name, colours[name], rank))
        # Under a plan, an ordinary table's buckets are its shards, which are drawn already.
        bucketed = {
            one.name: colours[one.name]
            for one in (layout._placement(name).table for name in colours)
            if one.is_row_wise and (one.buckets or not layout._is_planned)
        }
        if bucketed:
            blocks.append(panels.bucket_strips(data, bucketed, count, rank))
        if len(data.rows_of("slices", name)):
            blocks.append(panels.along_rows(data, name, colours[name], count, rank))
        if (data.rows_of("hot_ids", name)["count"] > 1).any():
            blocks.append(panels.hot_ids(data, name, colours[name]))
        return blocks

    def _suggestion(self, chosen: Suggestion, name: str, colour: str, rank: int) -> list[d.Block]:
        words = [markup.strong(chosen._verdict()), markup.paragraph(chosen._terms())]
        blocks: list[d.Block] = [d.Section("", markup.join(words), wide=True)]
        if plan := chosen._plan:
            unit = self._data.unit
            y = replace(plan_panels.axis_of(unit), title=f"{NOUNS[unit]} in held-out rows")
            loads = [(chosen.before, plan.before), (chosen.imbalance, plan.after)]
            blocks += panels.before_and_after("all tables", palette.MUTED, loads, y, rank)
        elif name in chosen._trials:
            blocks += self._one_table(chosen.name, name, colour, rank)
        else:
            changed = d.listed(map(d.shorten, chosen._trials))
            note = f"It leaves {d.shorten(name)} as it is. Choose {changed} to see its effect."
            blocks.append(d.Section("", markup.faint(note), wide=True))
        code = chosen.code
        note = "Cut short; the suggestion's .code has all of it." * (len(code) > LONGEST_CODE)
        lines = markup.code_block(code[:LONGEST_CODE])
        return [*blocks, d.Section("In your pipeline", lines, note=note, wide=True)]

    def _one_table(self, fix: str, name: str, colour: str, rank: int) -> list[d.Panel]:
        rows, title = (ALL, "ids") if fix == "deduplicate" else (HELD_OUT, "ids in held-out rows")
        by_block = [self._data.candidates[name][one].loads[rows] for one in ("today", fix)]
        received = self.report.layout._placement(name).received
        loads = [(float(imbalance(own)), received(own)) for own in by_block]
        return panels.before_and_after(name, colour, loads, d.Axis(title), rank)


def _number(text: str) -> int:
    digits = text.strip().replace(",", "").lower()
    try:
        return int(digits, 16 if digits.startswith("0x") else 10)
    except ValueError:
        raise InputError(
            f"{d.shorten(text)!r} is not a whole number. Type one, such as 64."
        ) from None
