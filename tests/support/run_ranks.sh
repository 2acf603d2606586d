#!/usr/bin/env bash
# run_ranks.sh RANKS DEATHS PROGRAM [ARGUMENT...]
#
# Runs a job whose ranks share one GPU, as a launcher that spares the survivors would. Succeeds if
# exactly DEATHS ranks die of SIGKILL and the others exit with 0.
set -u
size=$1 expected_deaths=$2
shift 2
share=$(dirname "${BASH_SOURCE[0]}")/../../examples/share_gpu.sh

export WORLD_SIZE=$size MASTER_ADDR=127.0.0.1 MASTER_PORT=29500 NCCLPP_JOB_ID=$$
export NCCLPP_TIMEOUT=30s NCCLPP_CONNECT_TIMEOUT=30s
pids=()
for ((rank = 0; rank < size; ++rank)); do
  RANK=$rank LOCAL_RANK=$rank "$share" "$@" &
  pids+=($!)
done

deaths=0 failures=0
for pid in "${pids[@]}"; do
  wait "$pid"
  case $? in
    0) ;;
    137) deaths=$((deaths + 1)) ;;
    *) failures=$((failures + 1)) ;;
  esac
done
echo "$size ranks: $deaths killed, $failures failed"
((failures == 0 && deaths == expected_deaths))
