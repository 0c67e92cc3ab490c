#!/bin/sh
# Make an environment with the "lowest-direct" or the "highest" versions that pyproject.toml allows.
# An interpreter that has torch, such as a conda environment's, lends it, which saves the download.
# Otherwise torch comes from PyPI, with CUDA on Linux, unless UV_TORCH_BACKEND=cpu is set.
# Usage: install_versions.sh UV PYTHON FOLDER RESOLUTION
set -eu
uv=$1 python=$2 folder=$3 resolution=$4
install="$uv pip install --quiet --python $folder/bin/python"

if "$python" -c 'import importlib.util as u; exit(not u.find_spec("torch"))' 2>/dev/null; then
  "$uv" venv --quiet --clear --python "$python" --system-site-packages "$folder"
  echo torch >"$folder/lent.txt"
  install="$install --excludes $folder/lent.txt"
else
  "$uv" venv --quiet --clear --python "$python" "$folder"
fi

$install --resolution "$resolution" --requirements pyproject.toml --extra jax
$install --editable '.[test]'  # the tools at their newest; what is there stays
"$folder/bin/python" - <<'END'
import platform
from importlib.metadata import requires, version

from packaging.requirements import Requirement

names = [one.name for one in map(Requirement, requires("shardviz")) if one.marker is None]
print(f"Python {platform.python_version()}", *(f"{n} {version(n)}" for n in [*names, "jax"]), sep=", ")
END
