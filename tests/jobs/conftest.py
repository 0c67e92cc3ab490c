import tempfile
from pathlib import Path

import pytest

import shardviz as sv


@pytest.fixture(scope="package")
def cluster():
    with sv.Cluster(4, timeout=120) as ranks:
        yield ranks


@pytest.fixture(scope="session")
def new_folder():
    """Makes an empty folder for each example of a property test."""
    with tempfile.TemporaryDirectory() as root:
        yield lambda: Path(tempfile.mkdtemp(dir=root))
