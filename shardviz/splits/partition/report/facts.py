"""What a `PartitionReport` holds beside its frames. The fields' names are the saved file's keys."""

from dataclasses import dataclass


@dataclass(frozen=True)
class PartitionFacts:
    edges: int  # rows of the input
    cut_edges: int  # those whose ends are on two ranks
    undirected: bool
    adds_reverses: bool  # an undirected graph may list both directions itself
    has_train: bool  # otherwise every node is taken for a training node
    batch_size: int
    fanout: list[int]
    run: int  # neighbouring ranks that share a row of `traffic`
    missing: int  # ids that were skipped
    guesses: list[str]  # columns that were guessed, in sentences

    @property
    def edge_cut(self) -> float:
        return self.cut_edges / max(1, self.edges)
