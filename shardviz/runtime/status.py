"""The report of a cluster: each rank's host, device, memory and state."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pandas as pd

from shardviz.report import Finding, Invocation, Origin, Report
from shardviz.runtime.crew import Crew
from shardviz.runtime.roster import Seat
from shardviz.text import counted, name_ranks

if TYPE_CHECKING:
    from shardviz.runtime.cluster import Cluster


class Status(Report):
    """A cluster at one moment. `rerun()` looks again.

    >>> with sv.Cluster(2) as cluster:
    ...     status = cluster.status()
    >>> status.headline
    'Both ranks are ready, on 1 machine'
    >>> status.ranks[["rank", "host", "device", "state"]]
       rank       host device  state
    0     0  localhost    cpu  ready
    1     1  localhost    cpu  ready
    """

    kind = "cluster"
    view = "shardviz.runtime.view:ClusterView"

    @property
    def ranks(self) -> pd.DataFrame:
        """[rank, host, pid, device, memory, gpu_memory, state]; memory is in bytes.

        Pages that ranks share are divided among them. A state is "ready", "busy", "stopped" (its
        process starts at the next call), "missing" (its machine has not joined) or "closed".
        """
        return self._frames["ranks"]

    def _in_state(self, state: str) -> list[int]:
        return self.ranks["rank"][self.ranks["state"] == state].tolist()

    def _headline(self) -> str:
        size, states = len(self.ranks), self.ranks["state"]
        present = self.ranks[states != "missing"]
        where = f"on {counted(present['host'].nunique(), 'machine')}"
        if self._in_state("closed"):
            return f"This cluster of {counted(size, 'rank')} is closed"
        if len(present) < size:
            joined = f"{len(present):,} of {counted(size, 'rank')} have joined"
            return f"{joined}, {where}" if len(present) else joined
        state = "busy" if self._in_state("busy") else "ready"
        if (count := len(self._in_state(state))) < size:
            return f"{count:,} of {counted(size, 'rank')} are {state}, {where}"
        subject = {1: "The one rank is", 2: "Both ranks are"}.get(size, f"All {size:,} ranks are")
        return f"{subject} {state}, {where}"

    def _findings(self) -> Iterator[Finding]:
        if missing := self._in_state("missing"):
            message = f"Missing: {name_ranks(missing)}. {self._facts['advice']}"
            yield Finding("ranks-missing", "warning", message)
        if stopped := self._in_state("stopped"):
            message = f"The next call starts {name_ranks(stopped)}, with no variables."
            yield Finding("ranks-stopped", "info", message)
        if self.origin.device == "cuda" and self.origin.backend == "gloo" and not missing + stopped:
            yield Finding(
                "gpus-shared",
                "info",
                "Ranks share GPUs, so gloo carries their data through host memory. Counts are "
                "exact, but times say nothing of NCCL. For that, start one rank for each GPU.",
            )


def survey(cluster: "Cluster", crew: Crew, *, is_idle: bool) -> Status:
    """Only an idle cluster's supervisors can be asked for their ranks' memory."""
    memory = crew.measure_memory() if is_idle else {}

    def state(seat: Seat) -> str:
        if cluster.closed:
            return "closed"
        if seat.supervisor is None:
            return "missing"
        if seat.channel is None:
            return "stopped"
        return "ready" if is_idle else "busy"

    seats = crew.roster.seats
    frame = pd.DataFrame(
        {
            "rank": [seat.rank for seat in seats],
            "host": [seat.host for seat in seats],
            "pid": pd.array([seat.pid if seat.channel else None for seat in seats], "Int64"),
            "device": [seat.device or crew.device for seat in seats],
            "memory": pd.array([memory.get(seat.rank) for seat in seats], "Int64"),
            "gpu_memory": pd.array([s.gpu_memory if s.channel else None for s in seats], "Int64"),
            "state": [state(seat) for seat in seats],
        }
    )
    missing = int((frame["state"] == "missing").sum())
    advice = crew.roster.explain_absence() if missing else ""
    origin = Origin(True, len(seats) - missing, crew.backend, crew.device)
    return Status({"advice": advice}, {"ranks": frame}, origin, Invocation(cluster.status, {}))
