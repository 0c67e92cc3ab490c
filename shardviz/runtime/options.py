"""Checks of a cluster's arguments, made before anything is started."""

import numbers
import sys
from typing import Any

from shardviz.errors import InputError, unknown

MAX_RANKS = 1 << 16
_USUAL_PER_MACHINE = 8


def checked_size(size: Any, what: str = "The number of ranks") -> int:
    if isinstance(size, bool) or not isinstance(size, numbers.Integral) or size < 1:
        raise InputError(f"{what} is {size!r}. Give a whole number, 1 or more.")
    if int(size) > MAX_RANKS:
        raise InputError(
            f"{what} is {size:,}, past the limit of {MAX_RANKS:,}; no machine has the memory. "
            "Start a few ranks, and ask about a larger world with world_size=."
        )
    return int(size)


def checked_device(device: Any) -> str:
    if str(device) not in ("cpu", "cuda"):
        raise unknown("device", device, ["cpu", "cuda"])
    return str(device)


def checked_timeout(timeout: Any) -> float | None:
    if timeout is None:
        return None
    if isinstance(timeout, bool) or not isinstance(timeout, numbers.Real) or not float(timeout) > 0:
        raise InputError(f"timeout={timeout!r} is not a time. Give seconds above 0, or None.")
    return float(timeout)


def checked_host(host: Any, port: Any) -> str:
    if not isinstance(host, str) or host in ("", "0.0.0.0", "::"):
        raise InputError(
            f"host={host!r} is not an address that ranks can call. Give this machine's name or "
            "address on the network that it shares with them."
        )
    if isinstance(port, bool) or not isinstance(port, int) or not 0 <= port < 1 << 16:
        raise InputError(f"port={port!r} is not a port. Give 1 to 65535, or 0 for any free one.")
    return host


def checked_per_machine(per_machine: Any, size: int) -> int:
    if per_machine is None:
        return max(count for count in range(1, _USUAL_PER_MACHINE + 1) if size % count == 0)
    count = checked_size(per_machine, "per_machine")
    if size % count:
        raise InputError(
            f"per_machine={count} does not divide {size} ranks ({size} % {count} = "
            f"{size % count}). Choose a divisor of {size}."
        )
    return count


def check_platform() -> None:
    if sys.platform == "win32":
        raise InputError("Ranks need Linux or macOS. On Windows, run shardviz under WSL.")
