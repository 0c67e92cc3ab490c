"""The lines that apply a remedy in the user's own pipeline. They need torch alone."""

from collections.abc import Mapping
from pprint import pformat
from typing import Any

import torch

from shardviz.buckets.hashing import MULTIPLIERS
from shardviz.buckets.trials import Trial

HOT_FILE = "hot_ids.pt"

_HASH = f"""\
mixed = (row + 1) * {MULTIPLIERS[0]:#x}
way = (way + ((mixed ^ mixed >> 32) * {MULTIPLIERS[1]:#x} >> 33)) % ways"""

_ROUTE = '''\
def route(table, ids):
    """The rank and local id of ids within the table. FBGEMM takes block_bucketize_pos."""
    edges = ids.new_tensor(BOUNDARIES[table])
    rank = torch.bucketize(ids, edges, right=True) - 1
    return rank, ids - edges[rank]'''

_IS_REPLICATED = '''\
def is_replicated(table, ids):
    """Look these up in a data-parallel table of the hot rows, and send only the others."""
    return torch.isin(ids, HOT[table].to(ids.device))'''

_DEDUPLICATE = '''\
def deduplicate(ids):
    """Send `unique` in place of a batch's ids; `embeddings[inverse]` restores the order."""
    unique, inverse = torch.unique(ids, return_inverse=True)
    return unique, inverse'''


def hot_tensors(trials: Mapping[str, Trial]) -> dict[str, torch.Tensor]:
    """By table: the hot ids over their new rows, or the ids to replicate."""
    return {
        name: torch.tensor([trial.remap.hot, trial.remap.hot_rows])
        if trial.remap and trial.remap.hot
        else torch.tensor(trial.replicated, dtype=torch.int64)
        for name, trial in trials.items()
    }


def code(remedy: str, trials: Mapping[str, Trial]) -> str:
    remaps = {name: trial.remap for name, trial in trials.items() if trial.remap}
    placed = any(remap.hot for remap in remaps.values())
    replicates = remedy.startswith("replicate")
    constants, functions = [], []
    if remaps or remedy in ("buckets", "shrink"):
        configs = {name: _config(trial) for name, trial in trials.items()}
        constants.append(_constant("CONFIGS", configs, "set these in the tables' configs"))
    if placed or replicates:
        constants.append(f"HOT = torch.load({HOT_FILE!r})  # written by this suggestion's .save()")
    if replicates:
        functions.append(_IS_REPLICATED)
    if remaps:
        shapes = {name: (one.ways, one.block, one.spare) for name, one in remaps.items()}
        constants.append(_constant("SHAPES", shapes, "ways, rows in each, spare rows in each"))
        hashed = [name for name, remap in remaps.items() if remap.hashed]
        functions.append(_remap(hashed, len(hashed) == len(remaps), placed))
    if remedy == "boundaries":
        edges = {name: list(trial.table.boundaries or ()) for name, trial in trials.items()}
        constants.append(_constant("BOUNDARIES", edges, "each rank's first row, then the end"))
        functions.append(_ROUTE)
    if remedy == "deduplicate":
        functions.append(_DEDUPLICATE)
    parts = ["import torch" * bool(functions), "\n".join(constants), *functions]
    return "\n\n".join(filter(None, parts))


def _config(trial: Trial) -> dict[str, int]:
    """The settings, by TorchRec's names."""
    table = trial.table
    size = {"input_hash_size" if table.kind == "managed" else "num_embeddings": table.rows}
    return size | ({"total_num_buckets": table.buckets} if table.buckets else {})


def _constant(name: str, value: Any, comment: str) -> str:
    first, *rest = pformat(value, width=90, compact=True, sort_dicts=False).splitlines()
    lines = [f"{name} = {first}", *(" " * (len(name) + 3) + line for line in rest)]
    return "\n".join([f"# {comment.capitalize()}.", *lines])


def _remap(hashed: list[str], all_hashed: bool, placed: bool) -> str:
    lines = [
        '"""One-to-one. Call it on the int64 ids of each table in SHAPES, before batching."""',
        "ways, block, spare = SHAPES[table]",
        "row, way = ids // ways, ids % ways",
    ]
    if all_hashed:
        lines += _HASH.splitlines()
    elif hashed:
        lines += [f"if table in {hashed!r}:", *(f"    {line}" for line in _HASH.splitlines())]
    lines += [
        "outside = (row + spare * (row >= 0)) * ways + way  # out of range, before and after",
        f"{'new =' if placed else 'return'} "
        "torch.where((row >= 0) & (row < block), way * (block + spare) + row, outside)",
    ]
    if placed:
        lines += [
            "hot, hot_rows = HOT[table].to(ids.device)",
            "at = torch.searchsorted(hot, ids).clamp(max=len(hot) - 1)",
            "return torch.where(hot[at] == ids, hot_rows[at], new)",
        ]
    return "\n    ".join(["def remap(table, ids):", *lines])
