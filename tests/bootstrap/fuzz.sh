#!/bin/sh
# Runs libFuzzer, with AddressSanitizer and UBSan, on every parser of net/ and bootstrap/.
# usage: fuzz.sh SECONDS [COMPILER OPTION...]     (the options must find CUDA's and NCCL's headers)
set -eu
seconds=${1:?usage: fuzz.sh SECONDS [COMPILER OPTION...]}
shift
here=$(cd "$(dirname "$0")" && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

sanitize='-fsanitize=fuzzer,address,undefined'
if ! echo 'extern "C" int LLVMFuzzerTestOneInput() { return 0; }' |
    clang++ $sanitize -x c++ - -o "$work/fuzz" 2>/dev/null; then
  echo "SKIPPED: fuzzing needs clang++ with libFuzzer"
  exit 77
fi

clang++ -std=c++17 -O1 $sanitize -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS \
  -I"$here/../../include" "$@" "$here/fuzz.cpp" -o "$work/fuzz"
mkdir "$work/corpus"
NCCLPP_FUZZ_CORPUS="$work/corpus" "$work/fuzz" -max_total_time="$seconds" -malloc_limit_mb=16 \
  -timeout=10 -verbosity=0 -print_final_stats=1 -artifact_prefix="$work/" "$work/corpus"
