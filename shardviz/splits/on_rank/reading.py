"""From a rank's pieces to the distinct nodes of each rank that it stands for."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from shardviz.collectives import all_gather, together
from shardviz.collectives.groups import Group
from shardviz.errors import InputError
from shardviz.splits.ids import Ids
from shardviz.splits.inputs.listing import Listing, Piece
from shardviz.splits.inputs.partition import Partition
from shardviz.splits.inputs.tables import Batch
from shardviz.splits.on_rank.agreement import agreed_form, common_form, require_same_options, terms
from shardviz.splits.on_rank.holdings import Holdings
from shardviz.splits.on_rank.intake import Intake, Source, union
from shardviz.splits.rule import Rule

MOST_KEPT_EDGES = 250_000  # on each rank, to draw from


@dataclass(frozen=True, eq=False)
class Study:
    """The options of an analysis, as ranks need them."""

    rule: Rule
    partition: Partition
    dtype: str | None = None
    focus: dict[str | None, Ids] = field(default_factory=dict)  # by node type; None is any


@dataclass(frozen=True, eq=False)
class KeptEdges:
    types: tuple[str, ...]
    ends: list[Tensor]


class Reading(Intake):
    """Made on every rank. `held` and `dtypes` then have the same node types everywhere."""

    def __init__(self, pieces: Sequence[Piece], study: Study, group: Group) -> None:
        super().__init__(group)
        self.study = study
        self.held: dict[str, Holdings] = {}
        self.dtypes: dict[str, torch.dtype] = {}
        self.edges: list[KeptEdges] = []
        self.has_all_edges = True
        self.known_nodes: dict[str, int] = {}
        self._forms: dict[str, str] = {}
        self._strayed = False  # whether keys were read for a holder that another rank stands for
        with together(group):
            sources = list(self.sources(pieces))
            lists = sum(source.listing.role == "edges" for source in sources)
            for source in sources:
                self._read(source, MOST_KEPT_EDGES // max(1, lists))
        self.agree()
        self._settle()

    def _read(self, source: Source, room: int) -> None:
        listing, row = source.listing, source.listing.table.first_row
        room = room if listing.role == "edges" else 0
        for end in listing.anchors:
            self.held.setdefault(listing.types[end], Holdings())
        if source.rows is not None:
            self.known_nodes.update(listing.known_nodes)
        for batch in self.batches(listing):
            if listing.anchors and len(batch.columns[0]):
                self._hold(batch, listing, self._holders(batch, source, row))
            if room > 0:
                self._keep([column[:room] for column in batch.columns], listing)
            row, room = row + batch.rows, room - len(batch.columns[0])
            if room < 0 and listing.role == "edges":
                self.has_all_edges = False
                if not listing.anchors:
                    break

    def _holders(self, batch: Batch, source: Source, row: int) -> Tensor | int:
        partition = self.study.partition
        if partition.deal == "slices" and partition.world_size == source.piece.parts:
            return source.piece.index
        self._strayed = True
        if partition.deal != "slices":
            return partition.by_node(batch, source.listing).to(self.device)
        assert source.rows is not None  # a piece that is no slice was refused beforehand
        return partition.by_row(batch, row, source.rows).to(self.device)

    def _hold(self, batch: Batch, listing: Listing, holders: Tensor | int) -> None:
        for end in listing.anchors:
            ids, name = batch.columns[end], listing.types[end]
            self._check_dtype(ids)
            self.names[name].note(ids)
            self._forms[name] = common_form(self._forms.get(name), ids.form, name)
            self.held[name].add(ids.keys.to(self.device), holders)

    def _check_dtype(self, ids: Ids) -> None:
        dtype = self.study.dtype
        if dtype and ids.is_text:
            raise InputError(f"dtype={dtype!r} is for integer ids, and these are strings.")
        if dtype == "int32" and (changed := ids.keys != ids.keys.int()).any():
            value = Ids(ids.keys[changed], ids.unsigned).spelled()[0]
            raise InputError(f"The id {value} does not fit dtype='int32'. Use 'int64'.")

    def _keep(self, columns: list[Ids], listing: Listing) -> None:
        for ids, name in zip(columns, listing.types, strict=True):
            self.names[name].note(ids)
        ends = [ids.keys.to(self.device, torch.int64, copy=True) for ids in columns]
        self.edges.append(KeptEdges(listing.types, ends))

    def _settle(self) -> None:
        study, group = self.study, self.group
        world_size = study.partition.world_size
        options = f"{terms(study.rule)} for {world_size} ranks by {study.partition.deal}"
        mine = options, list(self.held), self._forms, self._strayed
        everyones, types, forms, strayed = zip(*all_gather(mine, group), strict=True)
        require_same_options(everyones)
        self.held = {name: self.held.get(name) or Holdings() for name in union(types)}
        exact = study.dtype is None and study.rule.method != "stable"
        for name, holdings in self.held.items():
            form = agreed_form([one.get(name) for one in forms], name, exact=exact)
            self.dtypes[name] = torch.int32 if (study.dtype or form) == "int32" else torch.int64
            if any(strayed):
                holdings.send_home(world_size, self.device, group)
        self.match_labels(list(self.held))

    def focus(self, node_type: str) -> Tensor:
        """The keys of the nodes that the user asked about."""
        ids = self.study.focus.get(node_type, self.study.focus.get(None))
        if ids is None or ids.is_text != (self.names[node_type].form == "string"):
            return torch.empty(0, dtype=torch.int64, device=self.device)
        return ids.keys.to(self.device).long()
