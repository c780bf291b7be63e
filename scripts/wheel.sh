#!/usr/bin/env bash
# Leaves a manylinux wheel in dist/: wheel.sh PYTHON
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/apt.sh $(<scripts/packages.txt)
scripts/pip.sh wheel <<<$'auditwheel==6.8.2\npatchelf==0.19.3.0'

# With the same compiler name and relative paths as in build/, ccache has what `make` compiled.
built=$(mktemp -d "$PWD/build-wheel.XXXXXX")
trap 'rm -r "$built"' EXIT
export SKBUILD_BUILD_DIR=$built CXX=${CXX:-c++}
if command -v ccache >/dev/null; then export CMAKE_CXX_COMPILER_LAUNCHER=ccache CCACHE_BASEDIR=$PWD; fi
"$1" -m pip wheel --disable-pip-version-check --no-deps --wheel-dir "$built" .
# This checks that it needs only the libraries of every Linux, and tags it with the oldest that will do.
PATH=$PWD/.deps/bin:$PATH auditwheel repair --wheel-dir "$built/repaired" "$built"/*.whl
# `pip install dist/*.whl` fails if an earlier one is there too.
rm -f dist/hotforge-*.whl
install -D -m 644 -t dist "$built"/repaired/*.whl
