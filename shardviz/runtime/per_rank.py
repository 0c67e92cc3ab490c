"""Input that is already divided among the ranks."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Generic, TypeVar

from shardviz.errors import InputError

Item = TypeVar("Item")


class PerRank(Generic[Item]):
    """One item for each rank, in place of one input that shardviz deals out.

    >>> shares = sv.PerRank(["day0.parquet", "day1.parquet"])
    >>> len(shares), shares[1]
    (2, 'day1.parquet')

    A path is opened by the rank that gets it, so the file need only exist on that rank's machine.
    """

    def __init__(self, items: Iterable[Item]) -> None:
        is_one_thing = isinstance(items, str | bytes | Mapping) or hasattr(items, "columns")
        if is_one_thing or not isinstance(items, Iterable):
            raise InputError(
                f"PerRank got one {type(items).__name__}. Give a list with an item for each rank."
            )
        self.items: tuple[Item, ...] = tuple(items)
        if not self.items:
            raise InputError("PerRank got no items. Give a list with an item for each rank.")

    def __len__(self) -> int:
        return len(self.items)

    def __iter__(self) -> Iterator[Item]:
        return iter(self.items)

    def __getitem__(self, rank: int) -> Item:
        return self.items[rank]

    def __repr__(self) -> str:
        return f"PerRank({list(self.items)!r})"
