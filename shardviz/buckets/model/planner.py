"""Asking TorchRec's planner, which needs no GPU. Only this file imports TorchRec."""

import contextlib
import logging
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from shardviz.buckets.model.plans import PlanSetup, plan_entries, planned_table
from shardviz.buckets.model.tables import TORCHREC_DTYPES, Table
from shardviz.errors import InputError

Constraints = Mapping[str, Mapping[str, Any]]  # the arguments of each table's ParameterConstraints


def default_host_size(world_size: int) -> int:
    """What TorchRec takes outside a job."""
    return world_size if world_size % 8 else 8


def live_host_size(world_size: int) -> int:
    from torchrec.distributed.comm import get_local_size

    with _quiet():
        return get_local_size(world_size)


def planner_setup(planner: Any, tables: Sequence[Table], setup: PlanSetup) -> PlanSetup:
    """The setup, with what the user's own planner was told."""
    topology, constraints = planner._topology, planner._constraints or {}
    own = {
        one.name: constraints[one.config_name] for one in tables if one.config_name in constraints
    }
    allowed = {name: list(one.sharding_types) for name, one in own.items() if one.sharding_types}
    return replace(
        setup,
        source="planner",
        ranks_per_host=setup.ranks_per_host or topology.intra_group_size,
        device=topology.compute_device,
        gpu_bytes=topology.devices[0].storage.hbm or None,
        batch_size=planner._batch_size,
        pooling_factors={name: list(map(float, one.pooling_factors)) for name, one in own.items()},
        allowed=setup.allowed | allowed,
    )


def make_planner(
    world_size: int, setup: PlanSetup, constraints: Constraints | None = None, **options: Any
) -> Any:
    from torchrec.distributed.planner import (
        EmbeddingShardingPlanner,
        ParameterConstraints,
        Topology,
    )

    stock = {name: ParameterConstraints(**one) for name, one in (constraints or {}).items()}
    with _quiet():
        topology = Topology(world_size, setup.device, **topology_arguments(setup))
        return EmbeddingShardingPlanner(
            topology, setup.batch_size, constraints=stock or None, stats=[], **options
        )


def topology_arguments(setup: PlanSetup) -> dict[str, int]:
    arguments = {"local_world_size": setup.ranks_per_host, "hbm_cap": setup.gpu_bytes}
    return {name: value for name, value in arguments.items() if value}


def ask(planner: Any, model: torch.nn.Module) -> Any:
    """Its plan for a model, with the default sharders."""
    from torchrec.distributed.planner.types import PlannerError
    from torchrec.distributed.sharding_plan import get_default_sharders

    try:
        with _quiet():
            return planner.plan(model, get_default_sharders())
    except (PlannerError, ValueError, RuntimeError, AssertionError) as error:
        cause = str(error).strip().partition("\n")[0].strip()
        raise InputError(
            f"TorchRec's planner found no plan: {cause} Pass your own as plan=, or an "
            "EmbeddingShardingPlanner with your GPUs' memory and your constraints."
        ) from error


def replanned(
    tables: Sequence[Table], world_size: int, setup: PlanSetup, constraints: Constraints
) -> list[Table]:
    """The ordinary tables as the planner shards them under constraints; the others stay."""
    from torchrec.distributed.planner.proposers import GreedyProposer, UniformProposer

    # A managed table is planned as its slots. A virtual one takes no memory that can be planned.
    stand_ins = [
        replace(one, kind="ordinary", rows=one.slots or one.rows, slots=None, buckets=None)
        for one in tables
        if one.kind == "ordinary" or one.slots
    ]
    # The default proposers also try every combination for a small model, which takes long.
    proposers = [GreedyProposer(), UniformProposer()]
    planner = make_planner(world_size, setup, constraints, proposer=proposers)
    entries = plan_entries(stand_ins, ask(planner, meta_model(stand_ins)))
    return [planned_table(t, entries[t.name]) if t.kind == "ordinary" else t for t in tables]


def meta_model(tables: Sequence[Table]) -> torch.nn.Module:
    """Collections of these ordinary tables, in their own order, that take no memory."""
    import torchrec

    dtypes = {ours: theirs for theirs, ours in reversed(TORCHREC_DTYPES.items())}
    groups: dict[tuple[str, bool, int | None], list[Any]] = defaultdict(list)
    for table in tables:
        config = (torchrec.EmbeddingBagConfig if table.pooled else torchrec.EmbeddingConfig)(
            table.rows, table.dim, table.config_name, torchrec.DataType[dtypes[table.dtype]]
        )
        config.feature_names = list(table.features)
        groups[table.module, table.pooled, None if table.pooled else table.dim].append(config)
    model = torch.nn.ModuleList()
    for (_, pooled, _), configs in groups.items():
        collection = torchrec.EmbeddingBagCollection if pooled else torchrec.EmbeddingCollection
        model.append(collection(configs, device=torch.device("meta")))
    return model


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The planner warns of its own defaults, and logs every data-parallel table."""
    root, level = logging.getLogger(), logging.root.manager.disable
    handler = logging.NullHandler()  # with none, its first message would configure logging
    root.addHandler(handler)
    logging.disable(max(level, logging.WARNING))
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            yield
    finally:
        logging.disable(level)
        root.removeHandler(handler)
