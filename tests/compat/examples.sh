#!/usr/bin/env bash
# The examples of release 0.1, one function for each test: examples.sh FUNCTION [PROGRAM]
frozen=$(realpath "$(dirname "$0")/v0.1")
# shellcheck source=tests/packaging/common.sh
source "$(dirname "$0")/../packaging/common.sh"
export NCCLPP_SIM_DEVICES=4

# The copies stand for programs that users have written. If one fails, mend the library.
unchanged() {
  cd "$frozen"
  sha256sum --check --strict --quiet examples.sha256
  diff <(find examples -type f | sort) <(cut -d ' ' -f 3 examples.sha256 | sort)
}

# Each of these also checks its own result, and says so by its exit status.
quick_start() { prints "sum over 4 GPUs: 10" "$1"; }
peer_access() { prints "the buffer reached GPU 3 intact" "$1"; }
porting() { prints "every step gives what raw NCCL gives" "$1"; }
single_header() { prints "rank 3 counts 4" "$1"; }
stuck_rank() { prints "stuck_rank.cpp:21" "$1"; }
side_channel_bench() { prints $'\n    16 ' "$1" 16; }

quick_start_job() {
  prints "rank 0 of 1: the average is 1" "$1"
  # With a loopback address the port only names the job.
  export WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT=29500 NCCLPP_JOB_ID=compat-$$
  export NCCLPP_CONNECT_TIMEOUT=60s
  RANK=1 LOCAL_RANK=1 prints "rank 1 of 2: the average is 1.5" "$1" &
  RANK=0 LOCAL_RANK=0 prints "rank 0 of 2: the average is 1.5" "$1"
  wait $!
}

bench() {
  prints "# Out of bounds values : 0 OK" "$1" all -g 3 -e 1K -n 1 --compare --rounds 1
  prints '"format": "ncclpp-bench", "version": 1' "$1" -g 2 -e 64 -n 1 -G 1 --json
}

doctor() {
  local empty_node=(--root "$work" --nvml "$work/none")
  prints "all-reduce on GPUs 0-3 verified" "$1" "${empty_node[@]}"
  prints '"status":"healthy"' "$1" "${empty_node[@]}" --json
  NCCLPP_SIM_CORRUPT=0-1 refuses "peer_copy_corrupt" "$1" "${empty_node[@]}" --json
}

"$@"
