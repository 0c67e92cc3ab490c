#!/bin/sh
# On Linux without a GPU, install torch's CPU build, so that no CUDA libraries are downloaded later.
# Usage: install_torch.sh PYTHON
set -eu
python=$1
build='torch==2.13.0+cpu'

[ "$(uname -s)" = Linux ] || exit 0
nvidia-smi -L >/dev/null 2>&1 && exit 0
"$python" -m pip show --quiet torch 2>/dev/null && exit 0

"$python" -m pip install --quiet "$build" && exit 0
echo "pip's sources have no $build; taking it from PyTorch's CPU index."
"$python" -m pip install --quiet "$build" --index-url https://download.pytorch.org/whl/cpu
