#!/usr/bin/env bash
# Installs the requirements on standard input into .deps/, unless they are as last time: pip.sh GROUP
set -euo pipefail
cd "$(dirname "$0")/.."
requirements=$(cat)
installed=.deps/$1.txt
[[ $requirements != "$(cat "$installed" 2>/dev/null)" ]] || exit 0

echo "Installing Python packages into .deps/" >&2
python3 -m venv .deps
.deps/bin/python -m pip install --quiet --disable-pip-version-check --no-compile -r <(echo "$requirements")
echo "$requirements" >"$installed"
