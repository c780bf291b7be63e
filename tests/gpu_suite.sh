#!/usr/bin/env bash
# Runs the tests that need a GPU: gpu_suite.sh FOLDER [smoke|full|memcheck]
# FOLDER is build/ or the bundle. The programs run side by side, each with a log in $LOGS.
# $PYTHON needs pytest, PyTorch and transformers. By default it is the build's own, or python3 for the bundle.
set -euo pipefail
folder=$(realpath "$1")
kind=${2:-full}
logs=${LOGS:-$(mktemp -d)}
if [[ $("$folder/hotforge" info --json | python3 -c 'import json, sys; print(len(json.load(sys.stdin)["gpus"]))') == 0 ]]; then
  echo "There is no GPU, so every test would be skipped; see hotforge info." >&2
  exit 1
fi

run() {
  local log=$logs/$kind-$1.log
  shift
  if "$@" >"$log" 2>&1; then echo "passed: $log"; else echo "FAILED: $log" && return 1; fi
}

python=${PYTHON:-$(sed -n 's/^Python_EXECUTABLE:[A-Z]*=//p' "$folder/CMakeCache.txt" 2>/dev/null || echo python3)}
# pytest succeeds when every test skips, as all do if this Python's PyTorch sees no GPU.
python_tests() (
  cd "$(dirname "$0")/.."
  report=$(mktemp)
  trap 'rm "$report"' EXIT
  PYTHONPATH=$folder/python "$python" -m pytest -q -rfEs -p no:cacheprovider "$@" | tee "$report" &&
    grep -Eq '^[0-9]+ passed' "$report"
)

jobs=()
start() {
  run "$@" &
  jobs+=($!)
}

# What reads and writes closest to the ends of its tensors.
edges='*Smoke*:*PagesOfAnySize*:*Fa3Cuts*:*WindowUnderSplitK*:*SchedulerStays*:*KNeedOnly*'
for program in "$folder"/*_gpu_tests; do
  name=$(basename "$program")
  case $kind in
    smoke) start "$name" "$program" --gtest_filter='*Smoke*' ;;
    full)
      shards=$([[ $name == attention_* ]] && echo 3 || echo 2)
      for shard in $(seq 0 $((shards - 1))); do
        start "$name-$shard" env GTEST_TOTAL_SHARDS="$shards" GTEST_SHARD_INDEX="$shard" "$program" --gtest_filter='-*Alone*'
      done
      ;;
    memcheck)
      # The runtime's tests have no kernels of their own.
      [[ $name == runtime_* ]] || start "$name" compute-sanitizer --error-exitcode 1 "$program" --gtest_filter="$edges"
      ;;
    *) echo "The second argument is $kind; use smoke, full or memcheck." >&2 && exit 2 ;;
  esac
done
case $kind in
  smoke) start python python_tests -m 'gpu and smoke' ;;
  memcheck)
    # Without PyTorch's pool, each tensor is an allocation of its own.
    cd "$(dirname "$0")/.."
    start python-latent env PYTHONPATH="$folder/python" PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 \
      --kernel-name kns=latent_ "$python" -m pytest -q -p no:cacheprovider -m smoke -k 'test_latent_gpu and not naive'
    ;;
  full)
    models='test_transformers or test_architectures'
    start python-models python_tests -m gpu -k "$models"
    start python-flash_attn python_tests -m gpu -k test_flash_attn
    start python-latent-random python_tests -m gpu -k 'test_latent_gpu and random and not naive'
    start python-latent-naive python_tests -m gpu -k 'test_latent_gpu and naive'
    start python-latent-others python_tests -m gpu -k 'test_latent_gpu and not (random or naive)'
    start python-others python_tests -m gpu -k "not ($models or test_flash_attn or test_latent_gpu)"
    ;;
esac
status=0
for job in "${jobs[@]}"; do wait "$job" || status=1; done
# These fill the GPU's memory.
if [[ $kind == full ]]; then run alone "$folder/runtime_gpu_tests" --gtest_filter='*Alone*' || status=1; fi
exit $status
