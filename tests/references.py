"""Reference systems and tools that a user's machine may lack, but CI may not."""

import importlib
import os

import pytest


def unavailable(reason):
    """Skip with the reason; in CI, where nothing may skip, fail."""
    if os.environ.get("CI"):
        pytest.fail(f"{reason} (CI must have it)", pytrace=False)
    pytest.skip(reason, allow_module_level=True)


def require(module):
    """Import a reference system."""
    try:
        return importlib.import_module(module)
    except (ImportError, OSError) as error:
        unavailable(f"{module} cannot be imported ({error}); `make references` installs it")
