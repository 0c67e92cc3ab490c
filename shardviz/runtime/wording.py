"""Sets of ranks in words."""

import itertools
from collections.abc import Iterable


def name_ranks(ranks: Iterable[int]) -> str:
    """Name some ranks, with runs folded.

    >>> name_ranks([3]), name_ranks([0, 1, 2, 5, 7, 8])
    ('rank 3', 'ranks 0-2, 5, 7-8')
    """
    ordered = sorted(ranks)
    runs = []
    for _, pairs in itertools.groupby(enumerate(ordered), lambda pair: pair[1] - pair[0]):
        first, *rest = (rank for _, rank in pairs)
        runs.append(f"{first}-{rest[-1]}" if rest else str(first))
    return f"{'rank' if len(ordered) == 1 else 'ranks'} {', '.join(runs)}"
