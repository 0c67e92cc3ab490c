"""Tables, and the rule that routes their ids. Nothing here needs ranks.

- `tables`: `Table`, also from TorchRec's configs.
- `routes`: `Route`, the rule for one table.
- `placement`: `TablePlacement`, the ranks that hold one table's shards under any sharding type.
- `modules`, `plans` and `planner`: TorchRec's modules, plans and planner. `sharded_tables`
  makes tables of whichever the user passed.
- `layout`: `Layout`, all tables over a world of ranks.
- `jagged`: ids and jagged batches as checked tensors.
- `bucketizing`: `bucketize`, which sorts a batch by owning rank.
- `mixed_tables`: `mixed_table_fault`.
- `balance`: imbalance, and how it is written.
- `candidates`: a fix tried on one table, and remappings of ids.
"""
