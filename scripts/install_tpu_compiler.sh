#!/bin/sh
# Adds libtpu to .venv, for the tests that compile for a TPU, and then creates the file that it is given.
# There is no build for arm64, and some package indexes withhold it. Any other failure is an error.
set -eu
cd "$(dirname "$0")/.."

if output=$(.venv/bin/uv pip install --python .venv/bin/python --constraint requirements.lock libtpu 2>&1); then
  touch "$1"
  exit
fi
echo "$output" >&2
case "$output" in
  *"No solution found"*) echo "WARNING: libtpu cannot be had here, so NO TEST WILL RUN THE TPU COMPILER." >&2 ;;
  *) exit 1 ;;
esac
