import pytest

from shardviz.io import limits


@pytest.fixture
def write(tmp_path):
    """Write text or bytes to a file, and give its path."""

    def write(content, name="ids.csv"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.fixture
def small_blocks(monkeypatch):
    """Let a short file span many blocks, as a long one does."""
    monkeypatch.setattr(limits, "BLOCK_BYTES", 64)
