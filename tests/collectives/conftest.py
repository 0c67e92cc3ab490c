import pytest

import shardviz as sv


@pytest.fixture(scope="package")
def cluster():
    with sv.Cluster(4, timeout=120) as cluster:
        yield cluster
