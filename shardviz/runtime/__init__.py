"""The line from a notebook to its ranks.

    notebook ── template ── supervisor ── ranks      local: forked, reached over loopback
    notebook    torchrun ── supervisor ── rank       remote: one supervisor for each rank

Supervisors and ranks call in at the notebook's `listener`, prove the token (`handshake`), and get
their seats on the `roster`. The `crew` keeps them in one process group and makes each `call`;
after a fault, `recovery` frees the ranks and `faults` says whose it was. Subjects see only `team`.
"""

from shardviz.runtime.cluster import Cluster
from shardviz.runtime.per_rank import PerRank
from shardviz.runtime.progress import set_progress, working
from shardviz.runtime.team import Ranks, Team, team_for

__all__ = ["Cluster", "PerRank", "Ranks", "Team", "set_progress", "team_for", "working"]
