"""What an `AuditReport` holds beside its frames. The fields' names are the saved file's keys."""

from dataclasses import dataclass, field

from shardviz.splits.audit.model import AuditCheck, training_split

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
    item: str  # "node", "edge" or "triple"
    splits: list[str]
    types: dict[str, ItemTypeFacts]
    missing: int  # ids that were skipped
    guesses: list[str]  # columns that were guessed, in sentences
    more_checks: list[AuditCheck] = field(default_factory=list)  # that ran, beside `CHECKS`
    inferable: dict[str, int] = field(default_factory=dict)  # by held-out split
    time_kind: str = ""  # what the times are, if there are any
    is_two_sided: bool = False  # whether sources and destinations were taken as two types
    # By held-out split: its users, and those of them who have older rows.
    users: dict[str, tuple[int, int]] = field(default_factory=dict)
    ignored: list[str] = field(default_factory=list)  # columns of the splits that were not read

    @property
    def held_out(self) -> list[str]:
        train = training_split(self.splits)
        return [name for index, name in enumerate(self.splits) if index != train]

    def found(self, check: AuditCheck) -> int:
        """The offenders of all types."""
        return sum(about.found.get(check, 0) for about in self.types.values())
