"""The user's own modules that a rank has imported, so that the notebook can tell of edits."""

import inspect
import os
import sys
import sysconfig
from itertools import islice
from pathlib import Path

_LIBRARIES = (
    os.path.join(Path(__file__).parents[2], ""),
    os.path.join(sysconfig.get_path("stdlib"), ""),
    "site-packages",
    "dist-packages",
    "<frozen ",
)


def is_users(file: str) -> bool:
    """Whether a source file is neither Python's, an installed package's nor shardviz's."""
    return not any(part in file for part in _LIBRARIES)


def modified(file: str) -> int | None:
    """When a file was last written; None if it is gone."""
    try:
        return os.stat(file).st_mtime_ns
    except OSError:
        return None


class Imports:
    """Watches the end of `sys.modules`. To read it all would copy pages that ranks share."""

    def __init__(self) -> None:
        self._count = len(sys.modules)

    def take_new(self) -> dict[str, int]:
        """The user's files that were imported since the last take, and when each was written."""
        known, self._count = self._count, len(sys.modules)
        new = list(islice(reversed(sys.modules.values()), max(self._count - known, 0)))
        # A lazy module would load itself if it were asked for an attribute.
        files = (inspect.getattr_static(module, "__file__", None) for module in new)
        own = (file for file in files if isinstance(file, str) and is_users(file))
        return {file: when for file in own if (when := modified(file))}
