#!/usr/bin/env bash
# Writes the Python stubs of the protos under the given folder.
set -euo pipefail
out=$(realpath "$1")
cd "$(dirname "$0")"
python -m grpc_tools.protoc --proto_path=. \
  --python_out="$out" --grpc_python_out="$out" --mypy_out=quiet:"$out" --mypy_grpc_out=quiet:"$out" \
  tercet/v1/*.proto
