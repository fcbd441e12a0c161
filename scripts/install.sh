#!/bin/sh
# Installs Tercet into .venv at the locked versions, and builds its CPU kernels.
# Usage: scripts/install.sh '.[EXTRAS]' [arguments of `uv pip install`]
set -eu
cd "$(dirname "$0")/.."

refuse() {
  echo "$1 Nothing was installed." >&2
  exit 1
}

case "$(uname -s) $(uname -m)" in
  "Linux x86_64" | "Linux aarch64") ;;
  *) refuse "Tercet serves on Linux, x86-64 or arm64, and this is $(uname -s) $(uname -m). Use Compose instead: docker compose up. The client alone installs anywhere: pip install ." ;;
esac
compiler=${CXX:-c++}  # It may have more words, as "ccache g++" does.
command -v "${compiler%% *}" >/dev/null ||
  refuse "Tercet builds its CPU kernels with a C++ compiler. Install one (Debian, Ubuntu: apt install g++), or set CXX."

if [ ! -x .venv/bin/uv ]; then
  python3 -c 'import ensurepip' 2>/dev/null ||
    refuse "Tercet's set-up needs python3 with its venv module (Debian, Ubuntu: apt install python3-venv)."
  if python3.12 -c 'import ensurepip' 2>/dev/null; then
    python3.12 -m venv .venv
  else
    echo "Fetching Python 3.12"
    bootstrap=$(mktemp -d)
    trap 'rm -rf "$bootstrap"' EXIT
    python3 -m venv "$bootstrap"
    "$bootstrap/bin/pip" install --quiet --constraint requirements.lock uv
    "$bootstrap/bin/uv" venv --python 3.12 --seed --clear .venv
  fi
  .venv/bin/pip install --quiet --constraint requirements.lock uv
fi

echo "Installing into .venv; the first time, this takes a few minutes and about 6 GB"
.venv/bin/uv pip install --python .venv/bin/python --constraint requirements.lock \
  --excludes unused-packages.txt --reinstall-package tercet --editable "$@"
