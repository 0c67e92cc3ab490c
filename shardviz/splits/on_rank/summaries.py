"""What ranks send to the report. Each is small, whatever the size of the graph.

A *tag* says that rank `tag // splits` puts a node or edge in split `tag % splits`. A *mask* has a
bit for each split that some rank puts it in.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from shardviz.splits.model.hashing import Extent
from shardviz.splits.model.rule import Thresholds

NodeId = int | str  # as the user wrote it


@dataclass(frozen=True, eq=False)
class NodeClaims:
    """A row for each rank's word on each node. The rows of a node are side by side."""

    nodes: np.ndarray
    tags: np.ndarray


@dataclass(frozen=True, eq=False)
class SampledClaims(NodeClaims):
    hashes: np.ndarray
    occurrences: np.ndarray  # of the node, in the whole input


@dataclass(frozen=True, eq=False)
class ClassCounts:
    """An owner's nodes by class."""

    labels: np.ndarray
    counts: np.ndarray  # by label and split
    totals: np.ndarray  # by label; a node in two splits counts once
    labelled: int  # nodes that have a label


@dataclass(frozen=True, eq=False)
class NodeTypeSummary:
    """What one rank says of one node type. Its counts are of the nodes that it owns."""

    form: str
    masks: dict[int, int]  # nodes by mask
    shared_nodes: int
    by_rank: np.ndarray  # a row a rank: its nodes in each split, then shared, then in conflict
    conflicts: NodeClaims
    extent: Extent | None
    thresholds: dict[int, Thresholds]  # of the ranks that this one stands for
    windows: list[Extent | None]
    members: SampledClaims
    moved_as_int64: int
    classes: ClassCounts | None
    dropped: np.ndarray  # the first of the anchors that GiGL would leave out
    dropped_count: int
    seeding: np.ndarray | None  # a row a rank: the nodes in each split that the partition gives it


@dataclass(frozen=True, eq=False)
class SplitSummary:
    """One rank's part of a `SplitReport`."""

    types: dict[str, NodeTypeSummary]
    seeds: list[tuple[str, NodeId]]
    edges: Sequence[tuple[str, NodeId, str, NodeId]]  # to draw; from rank 0 only
    kept_edges: int
    has_all_edges: bool
    known_nodes: dict[str, int]
    missing: int
    guesses: set[str]
    splits_anchors: bool


class OwnedSplits(NamedTuple):
    """An owner's nodes of one type. A conflict has a row in each of its splits."""

    type: str
    nodes: np.ndarray
    splits: np.ndarray


@dataclass(frozen=True, eq=False)
class SplitChanges:
    """How one type's nodes differ between two analyses. The mask of an absent node is 0."""

    moves: np.ndarray  # nodes by their mask before and after
    nodes: np.ndarray  # the first of those that change
    before: np.ndarray  # their masks
    after: np.ndarray
