"""Who waits for whom: a box for each set of ranks that wait alike, with the causes on top."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from shardviz.display import Axis, Boxes, Lines, Mark, Panel, Pick, Points, palette
from shardviz.jobs.model.names import group_family, short_label, some_ranks
from shardviz.text import counted, listed, shorten

MOST_ROWS = 6
MOST_ACROSS = 4
CAUSE_WORDS = {
    "host": "host code stuck or left",
    "device": "device stuck",
    "died": "no dump; probably died",
    "mismatch": "collective mismatch",
    "deadlock": "deadlock",
    "undecided": "undecided",
}
_STYLES = {
    "culprit": (palette.ALERT, 0.34),
    "suspect": (palette.ORANGE, 0.25),
    "waiting": (palette.BLUE, 0.08),
    "no dump": (palette.MUTED, 0.1),
}
_HALF_HEIGHT = 0.3


@dataclass(eq=False)
class AlikeRanks:
    """Ranks that stand equally far from a cause, in the same kind of op and of group."""

    row: int
    members: list[Any]  # rows of the report's `ranks`
    awaited: list["AlikeRanks"] = field(default_factory=list)
    waits_for: set[int] = field(default_factory=set)
    x: float = 0.5

    @property
    def ranks(self) -> list[int]:
        return sorted(one.rank for one in self.members)

    @property
    def state(self) -> str:
        return min((one.state for one in self.members), key=[*_STYLES].index)

    @property
    def cause(self) -> str:
        return listed(self._distinct("cause", CAUSE_WORDS.__getitem__), 1)

    @property
    def op(self) -> str:
        kinds, numbers = self._distinct("op"), self._distinct("sequence")
        words = listed(kinds, 2) + (f" #{numbers[0]}" if len(numbers) == len(kinds) == 1 else "")
        is_over = words and self.members[0].unfinished == 0
        return f"after {words}" if is_over else words

    @property
    def group(self) -> str:
        groups = self._distinct("group")
        if len(groups) < 2:
            return short_label("".join(groups))
        family, *others = {*map(group_family, groups)}
        return f"{len(groups):,} × {family}" if family and not others else f"{len(groups):,} groups"

    @property
    def where(self) -> str:
        return listed(self._distinct("where"), 1)

    def _distinct(self, column: str, words: Any = str) -> list[str]:
        values = dict.fromkeys(getattr(one, column) for one in self.members)
        return [words(value) for value in values if value not in ("", -1)]


def folded(ranks: pd.DataFrame, waits: pd.DataFrame) -> list[AlikeRanks]:
    """The boxes, from the top row down."""
    table = ranks.fillna(dict.fromkeys(["sequence", "unfinished", "wait", "distance"], -1))
    table = table[(table["wait"] >= 0) | (table["cause"] != "")]
    last_row = min(int(table["distance"].to_numpy().max(initial=-1)) + 1, MOST_ROWS - 1)
    rows: dict[int, dict[Any, list[Any]]] = defaultdict(lambda: defaultdict(list))
    for one in table.itertuples(index=False):
        kind = group_family(one.group)
        key = (one.state, one.cause, one.op, one.wait if one.cause == "deadlock" else kind)
        row = last_row if one.distance < 0 else min(one.distance, MOST_ROWS - 1)
        rows[row][key[:2] if one.cause in ("host", "died") else key].append(one)
    boxes = []
    for row, (_, alike) in enumerate(sorted(rows.items())):
        sets = sorted(alike.values(), key=len, reverse=True)
        if len(sets) > MOST_ACROSS:
            sets[MOST_ACROSS - 1 :] = [[one for own in sets[MOST_ACROSS - 1 :] for one in own]]
        boxes += [AlikeRanks(row, members) for members in sets]
    box_of = {one.rank: box for box in boxes for one in box.members}
    awaited = waits["waits_for"].tolist()
    for box in boxes:
        if box.members[0].cause not in ("device", "mismatch"):
            for wait in {one.wait for one in box.members} - {-1}:
                box.waits_for.update(map(int, awaited[wait]))
        targets = {box_of[rank] for rank in box.waits_for if rank in box_of}
        box.awaited = [one for one in boxes if one in targets and one is not box]
        # The way to a cause is enough; `waits_for` keeps the rest.
        box.awaited = [one for one in box.awaited if one.row < box.row] or box.awaited
    for row in range(len(rows)):
        own = [box for box in boxes if box.row == row]
        own.sort(key=lambda box: np.mean([one.x for one in box.awaited if one.row < row] or 0.5))
        for at, box in enumerate(own):
            box.x = 0.5 + (at - (len(own) - 1) / 2) / _across(boxes)
    return sorted(boxes, key=lambda box: (box.row, box.x))


def _across(boxes: Sequence[AlikeRanks]) -> int:
    return max(3, int(np.bincount([box.row for box in boxes]).max()))


def wait_panel(boxes: Sequence[AlikeRanks], rank: int) -> Panel:
    half, letters = 0.46 / _across(boxes), 96 // _across(boxes)
    marks: list[Mark] = [*_arrows(boxes, half)]

    def edges(own: Sequence[AlikeRanks], margin: float = 0) -> list[np.ndarray]:
        x, y = np.array([(box.x, box.row) for box in own]).T
        wide, high = half + margin / 12, _HALF_HEIGHT + margin
        return [x - wide, x + wide, y - high, y + high]

    if chosen := [box for box in boxes if rank in box.ranks]:
        name = f"includes rank {rank}"
        marks.append(Boxes(*edges(chosen, 0.04), name=name, filled=False, outline=palette.INK))
    for state, (colour, shade) in _STYLES.items():
        if own := [box for box in boxes if box.state == state]:
            lines = [_lines(box) for box in own]
            marks.append(
                Boxes(
                    *edges(own),
                    name=state,
                    colour=colour,
                    outline=colour,
                    shade=shade,
                    text=["\n".join(shorten(one, letters) for one in box[:4]) for box in lines],
                    hover=["\n".join(one) for one in lines],
                    pick=Pick("rank", [box.ranks[0] for box in own]),
                )
            )
    rows = boxes[-1].row + 1
    note = "An arrow points to the ranks that are waited for. Click a box to choose a rank."
    if rows == MOST_ROWS:
        note = f"The last row holds all that are further from a cause. {note}"
    return Panel(
        "Who waits for whom",
        marks,
        x=Axis(range=(0, 1), hidden=True),
        y=Axis(range=(-0.5, rows - 0.5), hidden=True, reverse=True),
        height=20 + 108 * rows,
        wide=True,
        note=note,
    )


def _lines(box: AlikeRanks) -> list[str]:
    who = some_ranks(box.ranks, 26)
    if who.endswith(" more"):
        who = f"{counted(len(box.ranks), 'rank')}, from rank {box.ranks[0]}"
    words = [box.cause, box.op, box.group, box.where]
    return [who, *filter(None, words)] if any(words) else [who, box.state]


def _arrows(boxes: Sequence[AlikeRanks], half: float) -> Iterator[Mark]:
    path: list[tuple[float, float]] = []
    heads = defaultdict(list)
    for box in boxes:
        for target in box.awaited:
            if abs(target.row - box.row) > 1:
                continue
            # Along a row, arrows to the right pass above the boxes, and those to the left below.
            is_down = target.row > box.row or (target.row == box.row and target.x > box.x)
            side = -1 if is_down else 1
            lean = half * (np.clip(box.x - target.x, -0.6, 0.6) + (side < 0) / 4)
            tip = target.x + lean, target.row + side * (_HALF_HEIGHT + 0.06)
            bend = tip[0], tip[1] + side * 0.08
            if target.row == box.row:
                tail = [(box.x - lean, box.row + side * _HALF_HEIGHT), (box.x - lean, bend[1])]
            else:
                x = box.x + (side < 0) * half / 4
                tail = [(x, box.row - side * _HALF_HEIGHT), (x, box.row - side * 0.38)]
            path += [*tail, bend, tip, (np.nan, np.nan)]
            heads["triangle-down" if is_down else "triangle-up"].append(tip)
    if path:
        yield Lines(*np.array(path).T, colour=palette.MUTED, width=1.5)
    for symbol, tips in heads.items():
        yield Points(*np.array(tips).T, colour=palette.MUTED, symbol=symbol, size=11)
