"""The report of a job's flight-recorder dumps."""

from collections.abc import Iterable

import pandas as pd

from shardviz.jobs.report.facts import HangFacts
from shardviz.jobs.report.hang_findings import hang_findings, hang_headline
from shardviz.report import Finding, Report


class HangReport(Report[HangFacts]):
    """Who hung a job, why, and who merely waits. `sv.jobs.hang` makes one."""

    kind = "hang"
    view = "shardviz.jobs.view.hang_view:HangView"
    facts_type = HangFacts

    @property
    def culprits(self) -> list[int]:
        """The ranks to blame, sorted. Empty if there is none, or if the dumps cannot decide."""
        return [*self.facts.culprits]

    @property
    def causes(self) -> pd.DataFrame:
        """[cause, ranks, group, op, sequence, where, evidence, doubt]: where the waits end.

        A cause is "host", "device", "died", "mismatch", "deadlock", "network" or "undecided". The
        ranks of an undecided one are only suspects.
        """
        return self._frames["causes"]

    @property
    def waits(self) -> pd.DataFrame:
        """[ranks, group, op, sequence, where, waits_for]: an op a row, nearest to a cause first."""
        return self._frames["waits"]

    @property
    def ranks(self) -> pd.DataFrame:
        """[rank, state, cause, group, op, sequence, where, unfinished, wait, distance, file].

        The op is the rank's oldest unfinished one, or else its last. `wait` is a row of `waits`,
        and `distance` counts the waits between the rank and a cause.
        """
        return self._frames["ranks"]

    @property
    def standings(self) -> pd.DataFrame:
        """[group, rank, completed, issued]: the last such collective of each member."""
        return self._frames["standings"]

    @property
    def left_out(self) -> pd.DataFrame:
        """[file, reason]: the files that were not used."""
        return self._frames["left_out"]

    def _headline(self) -> str:
        return hang_headline(self.facts, self._frames)

    def _findings(self) -> Iterable[Finding]:
        return hang_findings(self.facts, self._frames)
