#!/usr/bin/env bash
# Writes the TypeScript stubs of the public protos under the given folder, which stands for this one.
# Needs npm, and the Python environment's buf, grpcio-tools and googleapis-common-protos.
set -euo pipefail
out=$(realpath "$1")
cd "$(dirname "$0")"
[[ -d node_modules ]] || npm ci --ignore-scripts --no-audit --no-fund --silent
buf generate --output "$out" ../../protos --path ../../protos/tercet/v1/inference.proto

# Refusals carry a google.rpc.BadRequest, which the runtime library does not include.
packages=$(python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
python -m grpc_tools.protoc --proto_path="$packages" --include_imports --descriptor_set_out=/dev/stdout \
  google/rpc/error_details.proto |
  buf generate --output "$out" --type google.rpc.BadRequest -- -#format=binpb
