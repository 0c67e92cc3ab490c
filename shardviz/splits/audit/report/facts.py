"""What an `AuditReport` holds beside its frames. The fields' names are the saved file's keys."""

from dataclasses import dataclass

from shardviz.splits.audit.model import AuditCheck

# Those that are faults in any graph. An edge's reverse is a fault only in an undirected one.
CHECKS: tuple[AuditCheck, ...] = ("conflicts", "exposed", "false_negatives", "unassigned")


@dataclass(frozen=True)
class ItemTypeFacts:
    """One node type or edge type."""

    items: int
    found: dict[AuditCheck, int]  # offenders, for the checks that have any
    labelled: int | None  # nodes that have a label, if there are labels


@dataclass(frozen=True)
class AuditFacts:
    undirected: bool
    batch_size: int | None
    is_divided: bool  # whether the user said what each rank has
    item: str  # "node" or "edge"
    splits: list[str]
    types: dict[str, ItemTypeFacts]
    missing: int  # ids that were skipped
    guesses: list[str]  # columns that were guessed, in sentences

    def found(self, check: AuditCheck) -> int:
        """The offenders of all types."""
        return sum(about.found.get(check, 0) for about in self.types.values())
