#!/usr/bin/env bash
# Tests a plugin against one release of its engine, with no GPU: test_engine.sh ENGINE VERSION [PYTEST OPTIONS]
# The release and tests/engines/ENGINE.txt go into build-engines/, over .deps/, with no dependencies resolved.
# pytest imports tests/engines/ENGINE_platform.py first, and then runs tests/engines/test_ENGINE*.py.
set -euo pipefail
cd "$(dirname "$0")/.."
engine=$1
folder=$PWD/build-engines/$1-$2
requirements=$(echo "$1==$2" && cat "tests/engines/$1.txt")
shift 2

if [[ $requirements != "$(cat "$folder/installed.txt" 2>/dev/null)" ]]; then
  echo "Installing Python packages into $folder/" >&2
  rm -rf "$folder"
  .deps/bin/python -m pip install --quiet --disable-pip-version-check --no-compile --no-deps \
    --target "$folder" -r <(echo "$requirements")
  echo "$requirements" >"$folder/installed.txt"
fi

export PYTHONPATH=$PWD/build/python:$PWD/tests/engines:$PWD/tests/python:$folder
export FAKE_DRIVER=$PWD/build/fake_driver CUDA_VISIBLE_DEVICES='' OMP_NUM_THREADS=1
export HOTFORGE_CACHE=$PWD/build-engines/cache.db VLLM_CACHE_ROOT=$PWD/build-engines/vllm-cache
exec .deps/bin/python -m pytest -q -p no:cacheprovider -p "$engine"_platform tests/engines/test_"$engine"*.py "$@"
