"""A change to a program, with what it saves."""

from dataclasses import dataclass
from typing import Literal

from shardviz.text import byte_size

Saving = Literal["traffic", "traffic between hosts", "parameter memory"]


@dataclass(frozen=True, repr=False)
class ProgramSuggestion:
    """`code` has the lines to write. Traffic is summed over all ranks, and memory is one rank's.

    Each saving holds if that suggestion alone is applied.
    """

    kind: str
    message: str
    code: str
    saved_bytes: int
    saves: Saving = "traffic"

    @property
    def saving(self) -> str:
        """In words."""
        where = "on each rank" if self.saves == "parameter memory" else "a step"
        return f"{byte_size(self.saved_bytes)} of {self.saves} {where}"

    def __repr__(self) -> str:
        code = "".join(f"\n    {line}".rstrip(" ") for line in self.code.splitlines())
        return f"[{self.kind}] Saves {self.saving}. {self.message}{code}"
