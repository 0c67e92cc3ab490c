"""The report of a job's profiler traces."""

from collections.abc import Iterable
from typing import Self

import pandas as pd

from shardviz.jobs.report.comparison import compare_profiles
from shardviz.jobs.report.facts import ProfileFacts
from shardviz.jobs.report.profile_findings import profile_findings, profile_headline
from shardviz.report import Finding, Report


class ProfileReport(Report[ProfileFacts]):
    """Where each rank's time goes, and who holds the others up.

    `sv.jobs.profile` and `Cluster.profile` make one.
    """

    kind = "profile"
    view = "shardviz.jobs.view.profile_view:ProfileView"
    facts_type = ProfileFacts

    @property
    def stragglers(self) -> list[int]:
        """The ranks that are late again and again, worst first. Empty if there is none."""
        return [*self.facts.stragglers]

    @property
    def pattern(self) -> str:
        """How lateness recurs: "steady", "intermittent", "moving", "once" or "none"."""
        return self.facts.pattern

    @property
    def step_seconds(self) -> float:
        """The mean step."""
        return self.facts.step_seconds

    @property
    def cost_seconds(self) -> float:
        """How long the late ranks hold the others up, in the mean step."""
        return self.facts.cost_seconds

    @property
    def ranks(self) -> pd.DataFrame:
        """[rank, compute_seconds, comm_seconds, exposed_seconds, idle_seconds, ...] of all steps.

        `waiting_seconds` is the part of the exposed time before the last member arrived, and
        `memory_seconds` is copies with nothing beside them. `caused_seconds` is the peers' waiting
        that this rank causes. Its clock is `clock_seconds` ahead of the first rank's.
        """
        return self._frames["ranks"]

    @property
    def steps(self) -> pd.DataFrame:
        """[rank, step, step_seconds, ..., is_late]: the times of `ranks`, by step."""
        return self._frames["steps"]

    @property
    def reasons(self) -> pd.DataFrame:
        """[rank, kind, name, where, seconds, peer_seconds]: what takes a late rank longer.

        A kind is "kernel", "op", "python" or "gap". Times are of a step in which it is late.
        """
        return self._frames["reasons"]

    @property
    def collectives(self) -> pd.DataFrame:
        """[step, group, op, where, members, traced, last_rank, late_seconds, bytes, seconds, ...].

        `last_rank` arrived `late_seconds` after the first, and then took `seconds`, which gives
        `bus_bandwidth`. `hardware_bandwidth` is estimated.
        """
        return self._frames["collectives"]

    @property
    def lateness(self) -> pd.DataFrame:
        """[collective, rank, turn, late_seconds]: each arrival at a row of `collectives`.

        `turn` is its place among the rank's collectives in that step.
        """
        return self._frames["lateness"]

    @property
    def bandwidth(self) -> pd.DataFrame:
        """[group, op, calls, bytes, seconds, bus_bandwidth, hardware_bandwidth, is_lower_bound].

        Where a member has no trace, the time may include a wait for it.
        """
        return self._frames["bandwidth"]

    @property
    def activities(self) -> pd.DataFrame:
        """[kind, name, seconds]: what a step's time goes to, on the mean rank."""
        return self._frames["activities"]

    @property
    def left_out(self) -> pd.DataFrame:
        """[file, reason]: the files that were not used."""
        return self._frames["left_out"]

    def _headline(self) -> str:
        return profile_headline(self.facts, self._frames)

    def _findings(self) -> Iterable[Finding]:
        return profile_findings(self.facts, self._frames)

    def _compare(self, other: Self) -> Report:
        return compare_profiles(
            (self.facts, self._frames), (other.facts, other._frames), other.origin
        )
