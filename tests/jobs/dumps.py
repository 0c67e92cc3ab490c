"""Generated jobs with planted faults, and the dumps that NCCL's recorder would write of them."""

import json
import pickle
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

START_NS = 1_750_000_000 * 10**9


@dataclass(frozen=True)
class Op:
    group: str
    kind: str
    peer: int | None = None  # a rank of the world
    size: int = 1024
    dtype: str = "BFloat16"


class Job:
    """Tensor, pipeline, data and expert parallelism. A device runs its ops in order."""

    def __init__(self, data, pipeline, tensor, steps=4):
        grid = np.arange(data * pipeline * tensor).reshape(pipeline, data, tensor)
        self.size = grid.size
        layouts = {
            "default_pg": grid.reshape(1, -1),
            "TENSOR": grid.reshape(-1, tensor),
            "PIPELINE": grid.reshape(pipeline, -1).T,
            "DATA": grid.transpose(0, 2, 1).reshape(-1, data),
            "EXPERT": grid.reshape(pipeline, -1),
        }
        self.groups, self.own = {}, [{} for _ in range(self.size)]
        for description, rows in layouts.items():
            for members in rows.tolist():
                name = str(len(self.groups))
                self.groups[name] = description, members
                for rank in members:
                    self.own[rank][description] = name
        self.programs = [self._step(rank, data * tensor) * steps for rank in range(self.size)]
        self.done = [len(program) for program in self.programs]
        self.issued = [*self.done]
        self.dead = set()

    def _step(self, rank, stride):
        own = self.own[rank]

        def message(kind, peer):
            return [Op(own["PIPELINE"], kind, peer)] * (0 <= peer < self.size)

        ops = [
            *message("recv", rank - stride),
            Op(own["TENSOR"], "_all_gather_base"),
            Op(own["EXPERT"], "all_to_all"),
            Op(own["TENSOR"], "_reduce_scatter_base"),
            *message("send", rank + stride),
            *message("recv", rank + stride),
            Op(own["TENSOR"], "all_reduce"),
            *message("send", rank - stride),
            Op(own["DATA"], "all_reduce"),
            Op(own["default_pg"], "all_reduce"),
        ]
        return [op for op in ops if len(self.members(op)) > 1]

    def members(self, op):
        return self.groups[op.group][1]

    def hung(self, fault, ranks, at, ahead=lambda rank: 6):
        """Run until nothing moves, with `fault` at the op `at` of each of `ranks`."""
        for rank in ranks:
            program = self.programs[rank]
            if fault in ("size", "dtype", "kind"):
                wrong = {"size": 512, "dtype": "Float", "kind": "broadcast"}[fault]
                program[at] = replace(program[at], **{fault: wrong})
            elif fault == "deadlock":
                program[at : at + 2] = program[at + 1], program[at]
        stopped = set(ranks) if fault in ("host", "died") else set()
        self.done, frozen, is_moving = [0] * self.size, set(), True

        def current(rank):
            is_over = rank in frozen or (rank in stopped and self.done[rank] == at)
            return None if is_over else next(iter(self.programs[rank][self.done[rank] :]), None)

        while is_moving:
            is_moving = False
            for rank in range(self.size):
                if (op := current(rank)) is None:
                    continue
                if op.peer is None:
                    together = self.members(op)
                    is_met = all(current(one) == op for one in together)
                else:
                    together, kind = [rank, op.peer], {"send": "recv", "recv": "send"}[op.kind]
                    is_met = current(op.peer) == replace(op, kind=kind, peer=rank)
                hit = (
                    {one for one in together if one in ranks and self.done[one] == at}
                    if is_met
                    else ()
                )
                if is_met and not (hit and fault == "network"):
                    is_moving = True
                    frozen |= hit if fault == "device" else set()
                    for one in set(together) - frozen:
                        self.done[one] += 1
        for rank, program in enumerate(self.programs):
            limit = at if rank in stopped else len(program)
            self.issued[rank] = min(self.done[rank] + 1 + ahead(rank), limit)
        self.dead = stopped if fault == "died" else set()
        return self

    def dump(self, rank, buffer=2000, only_active=False):
        counts, entries, status = Counter(), [], {}
        local_ids = {name: at for at, name in enumerate(self.own[rank].values())}
        for at, op in enumerate(self.programs[rank][: self.issued[rank]]):
            description, members = self.groups[op.group]
            is_message, is_done = op.peer is not None, at < self.done[rank]
            counts[op.group, is_message] += 1
            name = f"nccl:{op.kind}"
            if is_message:
                arrow = "->" if op.kind == "send" else "<-"
                name += f" {members.index(rank)}{arrow}{members.index(op.peer)}"
            own = status.setdefault(str(local_ids[op.group]), {"last_completed_collective": -1})
            own["last_enqueued_collective"] = counts[op.group, is_message]
            if is_done:
                own["last_completed_collective"] = counts[op.group, is_message]
            frames = [
                {"name": op.kind, "filename": "/env/torch/distributed/c10d.py", "line": 9},
                {"name": "step", "filename": "/src/train.py", "line": 10 + int(op.group) % 50},
            ]
            entries.append(
                {
                    "record_id": at,
                    "pg_id": local_ids[op.group],
                    "process_group": (op.group, description),
                    "collective_seq_id": counts[op.group, False],
                    "p2p_seq_id": counts[op.group, True],
                    "op_id": at,
                    "profiling_name": name,
                    "time_created_ns": START_NS + at * 10**6,
                    "input_sizes": [[op.size]],
                    "input_dtypes": [op.dtype],
                    "output_sizes": [[op.size]],
                    "output_dtypes": [op.dtype],
                    "state": "completed" if is_done else "scheduled",
                    "time_discovered_started_ns": None,
                    "time_discovered_completed_ns": START_NS + at * 10**6 if is_done else None,
                    "retired": is_done,
                    "timeout_ms": 600_000,
                    "is_p2p": is_message,
                    "frames": frames,
                }
            )
        config = {
            name: {"name": name, "desc": description, "ranks": str(self.groups[name][1])}
            for description, name in self.own[rank].items()
            if str(local_ids[name]) in status
        }
        entries = [one for one in entries[-buffer:] if not (only_active and one["retired"])]
        return {"version": "2.10", "pg_config": config, "pg_status": status, "entries": entries}

    def write(self, folder, name="nccl_trace_rank_{}", without=(), **options):
        for rank in set(range(self.size)) - self.dead - set(without):
            dump, path = self.dump(rank, **options), folder / name.format(rank)
            path.parent.mkdir(parents=True, exist_ok=True)
            is_json = name.endswith(".json")
            path.write_bytes(json.dumps(dump).encode() if is_json else pickle.dumps(dump, 2))
        return folder
