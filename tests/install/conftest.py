import shutil
from pathlib import Path

import pytest

from tests.install.shell import run
from tests.references import unavailable

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="package")
def repository(tmp_path_factory):
    """A git repository of the working tree as it is now, committed or not."""
    if not (ROOT / ".git").exists() or not shutil.which("git"):
        unavailable("this is not a git checkout")
    folder = tmp_path_factory.mktemp("repository")
    for name in run("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    author = ("-c", "user.name=test", "-c", "user.email=test@localhost")
    for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message=Copy the tree"]):
        run("git", *author, *step, cwd=folder)
    return folder


@pytest.fixture
def clone(repository, tmp_path):
    run("git", "clone", repository, "shardviz", cwd=tmp_path)
    return tmp_path / "shardviz"
