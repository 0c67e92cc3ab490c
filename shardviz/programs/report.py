"""The report on a whole program, of either framework."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import pandas as pd

from shardviz.errors import InputError
from shardviz.programs.changes import compare_programs
from shardviz.programs.findings import findings_of
from shardviz.programs.frames import frames_of, total
from shardviz.programs.records import Program
from shardviz.report import Finding, Invocation, Origin, Report
from shardviz.text import byte_size, counted

if TYPE_CHECKING:
    import networkx as nx

    from shardviz.axes import Plan


class ProgramReport(Report):
    """A program's collectives, each with its cost and the line that causes it.

    >>> import torch, torch.distributed as dist
    >>> report = sv.programs.trace(lambda: dist.all_reduce(torch.ones(100)), ranks=4)
    >>> report.collectives[["kind", "moved_bytes", "line"]]
             kind  moved_bytes  line
    0  all_reduce         2400     1

    Each of its `frames` is also an attribute: `lines`, `collectives`, `axes`, `setup`,
    `parameters`, `memory`, `ops` and `edges`. Bytes moved are those that all ranks receive.
    """

    kind = "program"
    view = "shardviz.programs.view:ProgramView"

    _found: Sequence[Finding] = ()

    @classmethod
    def _of(cls, program: Program, origin: Origin, source: Invocation | None = None) -> Self:
        ranks = max(origin.ranks, 1)
        facts = {
            **program.facts,
            "framework": program.framework,
            "mesh": dict(program.mesh),
            "caveat": program.caveat,
            "stopped": program.stopped,
            "tables": list(program.tables),
        }
        report = cls(facts, frames_of(program, ranks), origin, source)
        report._found = list(findings_of(program, ranks))
        return report

    def __getattr__(self, name: str) -> pd.DataFrame:
        frames = self.__dict__.get("_frames", {})
        if name not in frames:
            raise AttributeError(f"This report has no {name!r}. Its frames: {', '.join(frames)}.")
        return frames[name]

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self._frames]

    @property
    def mesh(self) -> dict[str, int]:
        """The size of each mesh axis."""
        return dict(self._facts["mesh"])

    @cached_property
    def moved_bytes(self) -> int:
        """What all ranks together receive, set-up and ops that cannot be costed aside."""
        return total(self.collectives["moved_bytes"]) or 0

    @cached_property
    def graph(self) -> nx.DiGraph:
        """The ops by id, with the columns of `ops` and `edges` as attributes."""
        import networkx as nx

        graph = nx.DiGraph()
        graph.add_nodes_from((row.pop("op"), row) for row in self.ops.to_dict("records"))
        for source, target, size, moved in self.edges.itertuples(index=False):
            so_far = graph.get_edge_data(source, target, {}).get("moved_bytes", 0)
            graph.add_edge(source, target, bytes=size, moved_bytes=so_far + moved)
        return graph

    def plan(self, op: int) -> Plan:
        """A JAX op, by its id in `ops`, as an axes plan with its steps."""
        from shardviz.axes import resolve

        if not pd.api.types.is_integer(op) or op not in self.ops["op"].to_numpy():
            raise InputError(f"There is no op {op!r}. Pass a value of the column `op` of `ops`.")
        if op not in self._problems:
            name = self.ops["name"][self.ops["op"] == op].iloc[0]
            raise InputError(
                f"Op {op} ({name}) has no plan: only JAX ops with a sharding rule have one. "
                "`collectives` has the shardings before and after each collective."
            )
        problem = json.loads(self._problems[op])
        if self._facts.get("platform"):  # It came from Python, so advice is to be written there.
            for side in ("operands", "results"):
                problem[side] = [_as_spec(text, problem["mesh"]) for text in problem[side]]
        return resolve(**problem)

    @cached_property
    def _problems(self) -> dict[int, Any]:
        return dict(self.problems.itertuples(index=False))

    @property
    def _runs(self) -> int:
        return total(self.collectives["count"][self.collectives["kind"] != "unknown"]) or 0

    def _headline(self) -> str:
        if self._facts["stopped"]:
            return self._facts["stopped"]
        unknown = int(self.collectives["moved_bytes"].isna().sum())
        rest = f"; {counted(unknown, 'op')} cannot be costed" if unknown else ""
        if not self._runs:
            return f"No collectives{' after set-up' if len(self.setup) else ''}{rest}"
        verb = "moves" if self._runs == 1 else "move"
        moved = f"{counted(self._runs, 'collective')} {verb} {byte_size(self.moved_bytes)}"
        if not self.moved_bytes:
            return moved + rest
        top = self.lines.iloc[0]
        share = "all" if top["share"] == 1 else f"{min(top['share'], 0.99):.0%}"
        return f"{moved}, {share} of it at {top['where']}{rest}"

    def _findings(self) -> Iterable[Finding]:
        return self._found

    def _compare(self, other: Self) -> Report:
        return compare_programs(self, other)


def _as_spec(text: str, mesh: Any) -> str:
    """Shardy's text as a PartitionSpec, if one can say it."""
    from shardviz.axes.notation.forms import as_mesh, as_sharding, written_as

    sharding = as_sharding(text, mesh=mesh)
    if sharding.mesh == as_mesh(mesh) and all(map(str.isprintable, sharding.mesh.shape)):
        with contextlib.suppress(InputError):
            return written_as(sharding, "jax")
    return text
