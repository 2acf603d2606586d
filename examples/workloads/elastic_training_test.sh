#!/usr/bin/env bash
# elastic_training_test.sh PROGRAM VICTIM
#
# Trains twice on eight ranks that share one GPU: undisturbed, and with rank VICTIM killed and
# replaced. Succeeds if the job went on with fewer ranks, grew again, and has the same weights.
set -euo pipefail
program=$1 victim=$2 steps=24
here=$(dirname "${BASH_SOURCE[0]}")
run_ranks=$here/../../tests/support/run_ranks.sh
folder=$(mktemp -d)
trap 'tail -n +1 "$folder"/*.log; rm -r "$folder"' EXIT
export LOCAL_WORLD_SIZE=8 NCCLPP_TIMEOUT=30s NCCLPP_CONNECT_TIMEOUT=60s

"$run_ranks" 8 0 "$program" $steps >"$folder/undisturbed.log" 2>&1

timeout 120 "$run_ranks" 8 1 "$program" $steps --kill "$victim" 7 --invite "$folder/invitation" \
  >"$folder/disturbed.log" 2>&1 &
job=$!
while [[ ! -f $folder/invitation ]] && kill -0 $job; do sleep 0.05; done
"$here/../share_gpu.sh" "$program" $steps --join "$folder/invitation" >"$folder/joiner.log" 2>&1 ||
  { kill $job && false; }
wait $job

grep -q '4 rank(s) at work, 3 spare' "$folder/disturbed.log"
grep -q "step $steps: 8 rank(s) at work" "$folder/disturbed.log"
expected=$(grep '^weights' "$folder/undisturbed.log")
grep -qx "$expected" "$folder/disturbed.log"
