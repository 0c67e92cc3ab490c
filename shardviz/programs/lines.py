"""Places in the user's own code, and how they are written."""

import functools
import linecache
import os
import sys
import sysconfig
from pathlib import PurePath

from shardviz.programs.records import Line

_INSTALLED = ("site-packages", "dist-packages")
_OURS = os.path.join(os.path.dirname(os.path.dirname(__file__)), "")
_STANDARD = os.path.join(sysconfig.get_path("stdlib"), "")


@functools.cache
def is_library(file: str) -> bool:
    """Whether a file belongs to Python, shardviz or an installed package."""
    is_installed = any(part in _INSTALLED for part in PurePath(file).parts)
    return is_installed or file.startswith((_OURS, _STANDARD, "<frozen "))


def line_at(file: str, line: int, function: str = "") -> Line:
    """A line with its text. A notebook's cell, whose file is a temporary name, becomes "cell 3"."""
    return Line(_cell_name(file) or file, line, function, linecache.getline(file, line).strip())


def label(where: Line) -> str:
    """A place in a few characters.

    >>> label(Line("/src/model.py", 42)), label(Line("cell 3", 7)), label(Line(argument="x"))
    ('model.py:42', 'cell 3, line 7', 'x')
    """
    if not where.file:
        return where.argument or "(no line)"
    if where.file.startswith("cell "):
        return f"{where.file}, line {where.line}"
    return f"{os.path.basename(where.file)}:{where.line}"


def _cell_name(file: str) -> str | None:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    cell = shell.compile.format_code_name(file) if shell else None  # ("Cell", "In[3]")
    return f"cell {cell[1].removeprefix('In[').removesuffix(']')}" if cell else None
