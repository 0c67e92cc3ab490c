"""A plan as stock `ParameterConstraints`: for TorchRec's planner here, and as lines to paste."""

from collections.abc import Mapping, Sequence
from typing import Any

from shardviz.buckets.model.placement import TablePlacement
from shardviz.buckets.model.planner import Constraints, topology_arguments
from shardviz.buckets.model.plans import CPU_SHARDINGS, PlanSetup
from shardviz.buckets.model.tables import SHARDINGS, SLICED, Table

Pooling = Mapping[str, Sequence[float]]  # by table: each feature's ids a sample


def allowed_types(table: Table, setup: PlanSetup) -> list[str]:
    """Those that stock TorchRec and the user's own constraints offer for a table."""
    if table.kind != "ordinary":
        return [table.sharding or "row_wise"]
    by_host = ("table_column_wise", "table_row_wise", "grid_shard")
    barred = () if table.pooled and setup.ranks_per_host else by_host
    offered = CPU_SHARDINGS if table.pooled and setup.device == "cpu" else SHARDINGS
    # The planner tries a grid only where it is asked for.
    wanted = setup.allowed.get(table.name) or [one for one in SHARDINGS if one != "grid_shard"]
    return [one for one in offered if one in wanted and one not in barred] or [str(table.sharding)]


def open_constraints(tables: Sequence[Table], setup: PlanSetup, pooling: Pooling) -> Constraints:
    """Measured pooling factors, which leave the types to the planner."""
    return {
        table.config_name: _arguments(table, allowed_types(table, setup), setup, pooling)
        for table in tables
    }


def pinned_constraints(
    tables: Sequence[Table], world_size: int, setup: PlanSetup, pooling: Pooling
) -> Constraints:
    """Measured pooling factors and each table's own type, which leave it only the ranks."""
    constraints: dict[str, dict[str, Any]] = {}
    for table in tables:
        # Constraints go by name, so tables that share one must share their types.
        types = constraints.get(table.config_name, {}).get("sharding_types", [])
        types = list(dict.fromkeys([*types, table.sharding or "row_wise"]))
        constraints[table.config_name] = own = _arguments(table, types, setup, pooling)
        if table.sharding in SLICED and table.dim:
            placement = TablePlacement(table, world_size, setup.ranks_per_host)
            own["min_partition"] = int(placement.widths.min())
    return constraints


def _arguments(
    table: Table, types: list[str], setup: PlanSetup, pooling: Pooling
) -> dict[str, Any]:
    factors = [max(round(factor, 2), 0.01) for factor in pooling[table.name]]
    arguments: dict[str, Any] = {"sharding_types": types, "pooling_factors": factors}
    if kernel := setup.kernels.get(table.name):
        sharded = "fused" if kernel == "dense" else kernel
        kernels = {"dense" if one == "data_parallel" else sharded for one in types}
        arguments["compute_kernels"] = sorted(kernels)
    return arguments | ({"use_virtual_table": True} if table.kind == "virtual" else {})


def planner_code(
    tables: Sequence[Table], world_size: int, setup: PlanSetup, pooling: Pooling
) -> str:
    constraints = pinned_constraints(tables, world_size, setup, pooling)
    has_mch = any(table.slots and not table.buckets for table in tables)

    def call(arguments: Mapping[str, Any]) -> list[str]:
        return [f"{name}={value!r}" for name, value in arguments.items()]

    topology = [str(world_size), repr(setup.device), *call(topology_arguments(setup))]
    return "\n".join(
        [
            "from torchrec.distributed.planner import "
            "EmbeddingShardingPlanner, ParameterConstraints, Topology",
            "",
            "# The pooling factors are measured. Keep any other settings of your own constraints.",
            "CONSTRAINTS = {",
            *(
                f"    {name!r}: ParameterConstraints({', '.join(call(arguments))}),"
                for name, arguments in constraints.items()
            ),
            "}",
            *[f"# The planner needs buckets={world_size} in each MCH module."] * has_mch,
            f"topology = Topology({', '.join(topology)})",
            f"planner = EmbeddingShardingPlanner(topology, batch_size={setup.batch_size}, "
            "constraints=CONSTRAINTS)",
        ]
    )
