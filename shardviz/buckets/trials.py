"""What a remedy would do to one table."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from shardviz.buckets.remaps import Remap
from shardviz.buckets.tables import Table


@dataclass(frozen=True)
class Trial:
    """A remedy tried on one table. `loads[LATEST]` is of a fit that did not see the latest rows."""

    table: Table
    loads: np.ndarray = field(compare=False)
    remap: Remap | None = None
    replicated: Sequence[int] = ()

    def facts(self) -> dict[str, Any]:
        """All but the loads, as JSON."""
        remap = self.remap and vars(self.remap)
        return {"table": vars(self.table), "remap": remap, "replicated": self.replicated}

    @classmethod
    def from_facts(cls, facts: Mapping[str, Any], loads: np.ndarray) -> "Trial":
        remap = facts["remap"] and Remap(**facts["remap"])
        return cls(Table(**facts["table"]), loads, remap, facts["replicated"])
