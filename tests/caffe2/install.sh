#!/usr/bin/env bash
# Makes a virtual environment with the Caffe2 host in the folder $1.
set -euo pipefail

python=
for candidate in python3.8 "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.8.*/bin/python; do
    if "$candidate" -c 'import ensurepip' 2>/dev/null; then
        python=$candidate
        break
    fi
done
if [[ -z $python ]]; then
    conda=$(command -v micromamba mamba conda | head -n 1 || true)
    if [[ -z $conda ]]; then
        echo "The Caffe2 host needs Python 3.8. Install python3.8, or micromamba or conda to fetch it." >&2
        exit 1
    fi
    "$conda" create --yes --quiet --prefix "$(realpath -m "$1-python")" --override-channels -c conda-forge python=3.8
    python=$1-python/bin/python
fi

"$python" -m venv "$1"
"$1/bin/pip" install --quiet --no-compile --disable-pip-version-check -r "$(dirname "$0")/requirements.txt"
