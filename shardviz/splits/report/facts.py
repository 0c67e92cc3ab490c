"""What a `SplitReport` holds beside its frames. The fields' names are the saved file's keys."""

from dataclasses import dataclass


@dataclass(frozen=True)
class NodeTypeFacts:
    form: str  # "string", "uint64", "int64" or "int32"
    nodes: int
    known_nodes: int | None  # how many the graph has, if a graph object said so
    shared: int  # nodes on more than one rank
    conflicts: int
    extent: tuple[int, int] | None  # the least and the greatest hash
    windows: list[tuple[int, int] | None]  # the hashes around the thresholds of val and of test
    all_members: bool  # whether the frame `members` has every node
    moved_as_int64: int  # int32 ids that would change split as int64
    labelled: int | None  # nodes that have a label, if there are labels
    dropped_by_gigl: int | None = None  # anchors; None in a report that did not count them


@dataclass(frozen=True)
class SplitFacts:
    method: str
    val: float
    test: float
    seed: int
    own_hash: bool
    deal: str
    batch_size: int | None
    types: dict[str, NodeTypeFacts]
    seeds: list[
        tuple[str, int | str]
    ]  # the type and id of the nodes that the graph is drawn around
    kept_edges: int  # those that the drawn edges were chosen from
    has_all_edges: bool  # whether every edge was kept
    missing: int  # ids that were skipped
    guesses: list[str]  # columns that were guessed, in sentences
    ignores_dtype: bool = False  # "int32" was asked for, but anchors are hashed as int64

    @property
    def node_count(self) -> int:
        return sum(about.nodes for about in self.types.values())

    @property
    def conflict_count(self) -> int:
        return sum(about.conflicts for about in self.types.values())

    @property
    def has_all_members(self) -> bool:
        return all(about.all_members for about in self.types.values())
