#!/usr/bin/env bash
# Writes the Go stubs of the public protos under the given folder, which stands for this one.
# Needs buf, protoc-gen-go and protoc-gen-go-grpc on PATH.
set -euo pipefail
out=$(realpath "$1")
cd "$(dirname "$0")"
buf generate --output "$out"
