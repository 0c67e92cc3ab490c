"""Fixes for an uneven load, scored on rows that they were not fitted to."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from shardviz.buckets.model.balance import BALANCED, HELD_OUT, LATEST, imbalance, times
from shardviz.buckets.model.candidates import CandidateFix
from shardviz.buckets.model.jagged import mapped
from shardviz.buckets.model.tables import Table
from shardviz.buckets.suggestions import fixes
from shardviz.buckets.suggestions.fixes import FIXES
from shardviz.display import markup
from shardviz.errors import unknown
from shardviz.io.output import replacing
from shardviz.report import PathLike
from shardviz.text import counted

SCORING = (
    "Imbalance is the worst table's max/mean. Held out: a random 30% of the rows, unseen by the "
    "fit. Latest: the last 10%, by a fit to the rows before them."
)


@dataclass(frozen=True, repr=False, eq=False)
class Suggestion:
    """One fix, applied to every table that it helps. Shown, it gives the lines that apply it.

    >>> report = sv.buckets.analyze(range(4000), sv.buckets.Table("item", rows=16_000), ranks=4)
    >>> interleave = next(one for one in report.suggest() if one.name == "interleave")
    >>> interleave.apply("item", [0, 1, 2, 3, 4]).tolist()
    [0, 4000, 8000, 12000, 1]
    """

    name: str
    imbalance: float  # of the worst table, on held-out rows, to two decimals
    before: float  # the same, as things are
    latest_imbalance: float  # on the latest rows, by a fit that saw only earlier ones
    floor: float  # the lower bound that the hottest id sets, on the held-out rows
    tables: list[Table]  # all of them, as they must be afterwards
    stock_torchrec: bool
    changes_checkpoints: bool
    _trials: Mapping[str, CandidateFix] = field(repr=False)  # of the tables that it changes

    @property
    def code(self) -> str:
        """The lines that apply it in a pipeline, in plain torch."""
        return fixes.code(self.name, self._trials)

    def apply(self, name: str, ids: Any) -> Any:
        """The ids to use for a table or feature. Only a remapping changes them, one-to-one.

        A tensor gives a tensor, a Series a Series, and anything else an array.
        """
        owners = {feature: one.name for one in self.tables for feature in one.features}
        owners |= {one.name: one.name for one in self.tables}
        if not isinstance(name, str) or name not in owners:
            raise unknown("table", name, owners)
        candidate = self._trials.get(owners[name])
        return mapped(ids, candidate.remap if candidate and candidate.remap else torch.clone)

    def save(self, path: PathLike = fixes.HOT_FILE) -> Path:
        """Write the hot ids that `code` loads: tensors by table, for `torch.load`."""
        with replacing(path) as file:
            torch.save(fixes.hot_tensors(self._trials), file)
        return Path(path)

    def _verdict(self) -> str:
        rows = "sampled batches" if self.name == "deduplicate" else "held-out rows"
        scores = f"from {times(self.before)} to {times(self.imbalance)} on {rows}"
        scores += f" ({times(self.latest_imbalance)} on the latest; "
        scores += f"lower bound {times(self.floor)})"
        return f"{FIXES[self.name].title}: {scores}"

    def _terms(self) -> str:
        works = "Works in" if self.stock_torchrec else "Needs more than"
        checkpoints = "must be converted" if self.changes_checkpoints else "stay valid"
        return f"{FIXES[self.name].how} {works} stock TorchRec; checkpoints {checkpoints}."

    def __repr__(self) -> str:
        return f"{self._verdict()}\n{self._terms()}\n\n{self.code}"

    def _repr_html_(self) -> str:
        words = (markup.paragraph(one) for one in (markup.strong(self._verdict()), self._terms()))
        return markup.join([*words, markup.code_block(self.code)], "")


class Suggestions(list[Suggestion]):
    """A list, best first, that is shown as a table."""

    unfitted: Sequence[str] = ()  # uneven tables that are neither changed nor scored

    _HEADER = ("fix", "held out", "latest", "stock TorchRec", "changes checkpoints")
    _NONE = "No fix is offered: the load is even, or too few rows show that one helps."

    def _rows(self) -> Iterator[list[str]]:
        for one in self:
            flags = ["yes" if on else "no" for on in (one.stock_torchrec, one.changes_checkpoints)]
            yield [one.name, times(one.imbalance), times(one.latest_imbalance), *flags]

    def _today(self) -> str:
        before, lower_bound = times(self[0].before), times(self[0].floor)
        today = f"Today {before}; the hottest id sets a lower bound of {lower_bound}."
        left_out = f" Left out: {counted(len(self.unfitted), 'uneven table')}; analyze those apart."
        return today + left_out * bool(self.unfitted)

    def _table(self, chosen: int | None = None) -> Any:
        if not self:
            return markup.faint(self._NONE)
        rows = ([markup.code(name), FIXES[name].title, *rest] for name, *rest in self._rows())
        header = ("name", *self._HEADER)
        return markup.table(header, rows, right=range(2, 6), chosen=chosen)

    def __repr__(self) -> str:
        if not self:
            return self._NONE
        return f"{pd.DataFrame(self._rows(), columns=self._HEADER).to_string()}\n{self._today()}"

    def _repr_html_(self) -> str:
        note = markup.paragraph(markup.faint(f"{self._today()} {SCORING}")) if self else ""
        return self._table() + note


def ranked_suggestions(
    tables: Sequence[Table],
    imbalances: pd.Series,
    candidates: Mapping[str, Mapping[str, CandidateFix]],
    lower_bound: float,
) -> Suggestions:
    """Each fix that helps one of the tables that were asked about.

    `imbalances` has each of those by name, and `candidates` those that fixes were tried on, whose
    worst lower bound is `lower_bound`. `tables` are all of the layout's.
    """
    others = imbalances.drop(list(candidates))
    balanced = max(others[others <= BALANCED], default=1.0)

    def scores(fix: str) -> np.ndarray:
        """[table, set of rows]"""
        return np.array(
            [imbalance(own.get(fix, own["today"]).loads) for own in candidates.values()]
        )

    ranked = []
    for name, fix in FIXES.items():
        own = {table: some[name] for table, some in candidates.items() if name in some}
        if not own or (name == "replicate_and_hash" and lower_bound == 1):
            continue
        # Finer digits are the luck of the draw, and should not decide the order.
        worst = scores(name).max(0, initial=balanced).round(2).tolist()
        pooled = any(candidate.table.pooled for candidate in own.values())
        suggestion = Suggestion(
            name,
            imbalance=worst[HELD_OUT],
            before=float(scores("today")[:, HELD_OUT].max(initial=balanced).round(2)),
            latest_imbalance=worst[LATEST],
            floor=round(float(lower_bound), 2),
            tables=[own[one.name].table if one.name in own else one for one in tables],
            stock_torchrec=fix.stock_pooled if pooled else fix.stock_sequence,
            changes_checkpoints=fix.changes_checkpoints,
            _trials=own,
        )
        # Where one hopeless table makes the worst all equal, the other tables decide.
        typical = scores(name)[:, HELD_OUT].mean().round(2)
        ranked.append(((worst[HELD_OUT], typical, not suggestion.stock_torchrec), suggestion))
    result = Suggestions(one for _, one in sorted(ranked, key=lambda entry: entry[0]))
    result.unfitted = others.index[others > BALANCED].tolist()
    return result
