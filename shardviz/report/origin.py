"""Where a report's numbers came from."""

from dataclasses import dataclass
from typing import Literal, Self

from shardviz.text import counted


@dataclass(frozen=True)
class Origin:
    """Measured on ranks, computed for a world that was not started, read, or estimated.

    >>> print(Origin(measured=True, ranks=4, backend="gloo"))
    Measured on 4 gloo ranks (cpu)
    >>> print(Origin(measured=False, ranks=4096))
    Computed for 4,096 ranks
    >>> print(Origin.read(16, "15 flight-recorder dumps"))
    Read from 15 flight-recorder dumps of 16 ranks
    >>> origin = Origin.estimated(256, "h100")
    >>> origin.kind, str(origin)
    ('estimated', 'Estimated for 256 ranks on h100')
    """

    measured: bool
    ranks: int
    backend: str = ""
    device: str = "cpu"
    files: str = ""  # what the numbers were read from, in words
    hardware: str = ""  # what they were estimated for

    @classmethod
    def read(cls, ranks: int, files: str) -> Self:
        return cls(False, ranks, files=files)

    @classmethod
    def estimated(cls, ranks: int, hardware: str) -> Self:
        return cls(False, ranks, hardware=hardware)

    @property
    def kind(self) -> Literal["measured", "computed", "read", "estimated"]:
        if self.hardware:
            return "estimated"
        return "read" if self.files else "measured" if self.measured else "computed"

    def __str__(self) -> str:
        ranks = counted(self.ranks, "rank")
        match self.kind:
            case "measured":
                return f"Measured on {counted(self.ranks, f'{self.backend} rank')} ({self.device})"
            case "read":
                return f"Read from {self.files} of {ranks}"
            case "estimated":
                return f"Estimated for {ranks} on {self.hardware}"
        return f"Computed for {ranks}" if self.ranks else "Computed"
