#!/usr/bin/env bash
# Leaves a manylinux wheel in dist/: wheel.sh PYTHON
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/apt.sh $(<scripts/packages.txt)
scripts/pip.sh wheel <<<$'auditwheel==6.8.2\npatchelf==0.19.3.0'

built=$(mktemp -d)
trap 'rm -r "$built"' EXIT
"$1" -m pip wheel --disable-pip-version-check --no-deps --wheel-dir "$built" .
# This checks that it needs only the libraries of every Linux, and tags it with the oldest that will do.
PATH=$PWD/.deps/bin:$PATH auditwheel repair --wheel-dir dist "$built"/*.whl
