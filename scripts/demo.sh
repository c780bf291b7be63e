#!/usr/bin/env bash
# Takes one attention case through hotforge's main job, in a cache of its own: demo.sh PROGRAM
set -euo pipefail
program=$(realpath "$1")
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
cd "$folder"
unset HOTFORGE_MODE HOTFORGE_SHIPPED TORCHELASTIC_RUN_ID SLURM_PROCID
export HOTFORGE_CACHE=$folder/kernels.db

step() { printf '\n== %s\n' "$1"; }
hotforge() {
  echo "\$ hotforge $*"
  "$program" "$@"
}

step "This machine"
hotforge info
target=()
[[ $("$program" info --json) == *'"model"'* ]] || target=(--target h100)

step "The workload: Llama 3 8B's attention over 4 prompts of 4,096 tokens"
tee demo.json <<'JSON'
{"version": 1, "cases": [
  {"id": "llama8b-4x4k", "op": "attention", "heads": 32, "kv_heads": 8, "depth": 128,
   "mask": "causal", "layout": "dense", "batch": [[4, 4096, 4096]]}
]}
JSON

step "Specialise: all the source that is written for this shape"
hotforge inspect demo.json --emit source "${target[@]}" >source.txt
sed '/^\/\/ .*\.cuh$/,$d' source.txt

step "Compile with NVRTC, into the cache"
hotforge prewarm demo.json --no-tune "${target[@]}"
hotforge inspect demo.json --emit resources "${target[@]}"

step "The PTX: its head, and the first of each kind of copy and tensor-core instruction"
hotforge inspect demo.json --emit ptx "${target[@]}" >ptx.txt
awk 'NR == 1 || /^\.(version|target|visible)/ || (match($0, /(cp\.async|w?g?mma|setmaxnreg)[a-z_.]*/) && !seen[substr($0, RSTART, RLENGTH)]++) {
  print substr($0, 1, 110) } END { print "... " NR " lines in all" }' ptx.txt

step "A second process finds it there, and compiles nothing"
hotforge prewarm demo.json --no-tune "${target[@]}"

if ((${#target[@]})); then
  step "Tuning, running, checking and timing need a GPU, and there is none here. With one, the demo goes on:"
  echo "\$ hotforge prewarm demo.json"
  echo "\$ hotforge bench demo.json"
else
  step "Tune: check and time each candidate"
  hotforge prewarm demo.json
  step "Run the winner, check it against the reference, and time it"
  hotforge bench demo.json
fi

step "The cache"
hotforge cache list
