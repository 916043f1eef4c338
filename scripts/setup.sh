#!/bin/sh
# Installs the package and its development tools in .venv, unless that is already done.
set -eu
cd "$(dirname "$0")/.."

CPU_TORCH="torch==2.13.0+cpu"
CPU_INDEX="https://download.pytorch.org/whl/cpu"
FINISHED=.venv/.setup-finished # holds what the set-up depended on
UNFINISHED=.venv/.setup-unfinished # marks a .venv that this script began, and so may start again

fail() { echo "$*" >&2; exit 2; }
inputs() { pwd -P; cat pyproject.toml; }
install() { .venv/bin/python -m pip install --disable-pip-version-check "$@"; }
recent() { "$1" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; }
has_torch() { .venv/bin/python -c 'import importlib.metadata as m; m.version("torch")' 2>/dev/null; }
has_gpu() { nvidia-smi --list-gpus >/dev/null 2>&1; }

create() {
    for python in "${PYTHON:-python3}" python3.14 python3.13 python3.12 python3.11 ""; do
        recent "$python" && break
        [ -z "${PYTHON:-}" ] || fail "PYTHON=$PYTHON is not Python 3.11 or newer."
    done
    [ -n "$python" ] || fail "Python 3.11 or newer is needed. Install it, or name it: make PYTHON=/path/to/python"
    rm -rf .venv
    mkdir .venv
    touch "$UNFINISHED"
    "$python" -m venv .venv || fail "Cannot make a virtual environment. On Debian or Ubuntu, install python3-venv."
}

# On Linux, plain torch brings gigabytes of CUDA libraries.
install_cpu_torch() {
    echo "No GPU found, so looking for PyTorch's CPU build." >&2
    install --no-deps "$CPU_TORCH" 2>/dev/null ||
        install --no-deps --retries 1 --index-url "$CPU_INDEX" torch ||
        echo "No CPU build can be had. Falling back to plain torch, which brings several GB of CUDA libraries." >&2
}

if [ -e "$UNFINISHED" ] || [ -z "$(ls -A .venv 2>/dev/null)" ]; then
    create
elif ! recent .venv/bin/python; then
    fail ".venv does not hold a working Python 3.11 or newer. Delete it and try again."
elif inputs | cmp -s - "$FINISHED"; then
    exit 0
fi

rm -f "$FINISHED"
if [ "$(uname -s)" = Linux ] && ! has_torch && ! has_gpu; then
    install_cpu_torch
fi
install --editable '.[dev]'
rm -f "$UNFINISHED"
inputs >"$FINISHED"
