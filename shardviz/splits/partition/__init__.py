"""How good a partition of a graph is, in the same five stages as an analysis."""
