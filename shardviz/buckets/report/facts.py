"""What a buckets report holds beside its frames. The field names are the saved file's keys."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from shardviz.buckets.model.candidates import Remap
from shardviz.buckets.model.plans import PlanSetup
from shardviz.buckets.model.tables import Table
from shardviz.buckets.on_rank.loads import TableNotes
from shardviz.buckets.on_rank.summary import Request, Summary
from shardviz.buckets.suggestions.search import PlanFix


@dataclass(frozen=True)
class CandidateFixFacts:
    """A `CandidateFix` without its loads, which are in the frame "trials"."""

    table: Table
    remap: Remap | None
    replicated: Sequence[int]


@dataclass(frozen=True)
class BucketFacts:
    tables: list[Table]
    rows: int
    batch_size: int | None  # None if the data came in batches
    steps: int
    traffic_group: int  # the ranks that one row of `traffic` sums
    loads_only: bool
    unused: list[str]  # id columns that no table reads
    notes: dict[str, TableNotes]
    trials: dict[str, dict[str, CandidateFixFacts]]  # by table and fix; "today" changes nothing
    inferred: bool  # whether the tables were made up from the data
    setup: PlanSetup = field(default_factory=PlanSetup)
    # Under a plan: today's, and then the suggested ones. Their loads are in the frame "plans".
    plans: list[PlanFix] = field(default_factory=list)

    @property
    def pooling(self) -> dict[str, list[float]]:
        """Each table's measured pooling factors."""
        notes = self.notes.items()
        return {k: one.pooling_factors for k, one in notes if isinstance(one.pooling_factors, list)}


def bucket_facts(
    summary: Summary, request: Request, setup: PlanSetup, inferred: bool
) -> BucketFacts:
    tables, schedule = request.layout.tables, summary.schedule
    return BucketFacts(
        tables=list(tables),
        rows=schedule.rows,
        batch_size=None if schedule.batched else schedule.units_a_step,
        steps=schedule.steps,
        traffic_group=1 << schedule.traffic_shift,
        loads_only=request.max_unique is None,
        unused=summary.unused,
        notes={table.name: notes for table, notes in zip(tables, summary.notes, strict=True)},
        trials={
            name: {fix: CandidateFixFacts(c.table, c.remap, c.replicated) for fix, c in own.items()}
            for name, own in summary.trials.items()
        },
        inferred=inferred,
        setup=setup,
    )
