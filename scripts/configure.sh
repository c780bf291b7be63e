#!/usr/bin/env bash
# Installs what the build lacks, then configures a CMake preset: configure.sh PRESET [CMAKE_ARGUMENT...]
set -euo pipefail
cd "$(dirname "$0")/.."
preset=$1
shift

scripts/apt.sh $(<scripts/packages.txt) ccache libgtest-dev libgmock-dev librapidcheck-dev

requirements=$(cat scripts/requirements.txt)
toolkit=${CUDA_HOME:-/usr/local/cuda}
if [[ ! -e $toolkit/include/cuda.h || ! -e $toolkit/lib64/libnvrtc.so ]]; then
  toolkit=
  requirements+=$'\nnvidia-cuda-nvrtc==13.0.88\nnvidia-cuda-runtime==13.0.96'
fi
scripts/pip.sh installed <<<"$requirements"

packages=$(.deps/bin/python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
options=(-DPython_EXECUTABLE="$PWD/.deps/bin/python" -Dnanobind_DIR="$packages/nanobind/cmake")
if [[ -n $toolkit ]]; then
  options+=(-DHOTFORGE_CUDA_INCLUDE="$toolkit/include" -DHOTFORGE_NVRTC_DIR="$toolkit/lib64")
else
  options+=(-DHOTFORGE_CUDA_INCLUDE="$packages/nvidia/cu13/include" -DHOTFORGE_NVRTC_DIR="$packages/nvidia/cu13/lib")
fi
# With relative paths, the packaging tests' copies of the tree reuse this build's objects.
if command -v ccache >/dev/null; then options+=(-DCMAKE_CXX_COMPILER_LAUNCHER="env;CCACHE_BASEDIR=$PWD;ccache"); fi

cmake --preset "$preset" --no-warn-unused-cli "${options[@]}" "$@" >/dev/null
