import pytest

import shardviz as sv
from shardviz.runtime.driver import faults
from tests.runtime.helpers import rank_sum


@pytest.fixture(scope="session")
def _four_ranks():
    with sv.Cluster(4) as cluster:
        yield cluster


@pytest.fixture
def cluster(_four_ranks, capsys):
    """Four ranks in good order, whatever the last test did to them."""
    _four_ranks.timeout = 120
    _four_ranks.run(rank_sum)
    capsys.readouterr()
    return _four_ranks


@pytest.fixture
def patient(monkeypatch):
    """On a loaded machine a rank can need over a second to come free, and would be replaced."""
    monkeypatch.setattr(faults, "TO_BE_FREED", 60)
    monkeypatch.setattr(faults, "TO_FAIL_ALIKE", 0)
