"""Reshards as the walk meets them, and the collectives and round trips that they come to."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

from shardviz.programs.lines import label
from shardviz.programs.records import Collective, RoundTrip
from shardviz.programs.shardy.pricing import Price, price_transfer
from shardviz.programs.shardy.sites import Context, Site
from shardviz.programs.shardy.snapshot import Node, Snapshot, Tensor
from shardviz.programs.shardy.tensors import Tensors, element_type


@dataclass(eq=False)
class Reshard:
    """One reshard or all-reduce, at one call site. `site` is its producer until a consumer is."""

    node: Node
    source: Tensor
    target: Tensor
    context: Context
    upstream: "Reshard | None"
    site: Site
    role: str
    tensor_name: str
    moved_bytes: int = 0  # by its collectives, over all their runs

    @property
    def reduces(self) -> bool:
        return self.node.name == "sdy.all_reduce"


def collective(
    price: Price | None, site: Site, context: Context, tensor: Tensor, **fields: str
) -> Collective:
    """The record of a collective, or with no price, of an op that cannot be costed."""
    notes = [fields.pop("note", "")]
    notes += [f"Counted for one pass of the loop at {label(at)}." for at in context.open_loops]
    notes += [
        f"Runs only in branch {n} of the conditional at {label(at)}." for at, n in context.branches
    ]
    return Collective(
        kind=price.kind if price else "unknown",
        moved_bytes=price.moved_bytes if price else None,
        where=site.where,
        axes=price.axes if price else (),
        group_size=price.group_size if price else 0,
        count=context.runs,
        phase=site.phase,
        implicit=not site.requested,
        op=site.op,
        cause=fields.get("cause", site.name),
        module=site.module,
        shape=tensor.shape,
        dtype=element_type(tensor.element)[0],
        before=fields.get("before", ""),
        after=fields.get("after", ""),
        note=" ".join(filter(None, notes)),
    )


class Settlement:
    """Reads reshards once the walk has blamed them all."""

    def __init__(self, snapshot: Snapshot, tensors: Tensors) -> None:
        self._transfers, self._tensors = snapshot.transfers, tensors
        self._paid: set[Reshard] = set()
        self._price = cache(lambda transfer: price_transfer(tensors, transfer))

    def collectives(self, reshard: Reshard) -> Iterator[Collective]:
        for transfer in self._transfers.get(reshard.node.id, ()):
            if price := self._price(transfer):
                cause = self._cause(reshard, price)
                reshard.moved_bytes += price.moved_bytes * reshard.context.runs
                named = f" ({cause.tensor_name})" if cause.tensor_name else ""
                yield collective(
                    price,
                    cause.site,
                    reshard.context,
                    transfer.source,
                    cause=", ".join(filter(None, [cause.site.name, cause.role])) + named,
                    before=price.before,
                    after=self._tensors.text(transfer.target),
                )

    def round_trip(self, way: tuple[Reshard, ...]) -> RoundTrip:
        """Several ways back can share a way out, which only the first one pays for."""
        out, back = way[0], way[-1]
        unpaid = [one for one in way if one not in self._paid]
        self._paid.update(way)
        return RoundTrip(
            out=out.site.where,
            back=back.site.where,
            home=self._tensors.text(out.source),
            away=self._tensors.text(back.source),
            moved_bytes=sum(self._least_bytes(one) * one.context.runs for one in unpaid),
            erased=not any(one.moved_bytes for one in way),
        )

    def _cause(self, last: Reshard, price: Price) -> Reshard:
        """Of the reshards that Shardy merged into `last`, the one that the collective is for."""
        merged = [last]
        while (one := merged[-1].upstream) and one.node.id not in self._transfers:
            merged.append(one)
        if price.kind in ("all_reduce", "reduce_scatter"):
            return next((one for one in merged if one.reduces), last)
        return max(merged, key=lambda one: (self._least_bytes(one), one.site.requested))

    def _least_bytes(self, reshard: Reshard) -> int:
        return 0 if reshard.reduces else self._tensors.moved_bytes(reshard.source, reshard.target)
