#!/usr/bin/env bash
# A machine without nlohmann/json still configures the doctor, also if every download fails.
# shellcheck source=tests/packaging/common.sh
source "$(dirname "$0")/../packaging/common.sh"

mkdir bin
for tool in micromamba git; do
  printf '#!/bin/sh\necho "$*" >>"%s"\nexit 1\n' "$work/asked" >"bin/$tool"
  chmod +x "bin/$tool"
done
export PATH=$work/bin:$PATH

configure() {
  "$CMAKE" -S "$SOURCE" -B build -DCMAKE_EXPORT_COMPILE_COMMANDS=ON -DNCCLPP_BUILD_TESTS=OFF \
    -DNCCLPP_ONLY=examples/tools/doctor -DNCCLPP_GPU=OFF -DCUDAToolkit_ROOT="$CUDA_INCLUDE/.." \
    -DNCCL_ROOT="$NCCL_INCLUDE/.." -Dfmt_DIR="$FMT_DIR" -DCLI11_DIR="$CLI11_DIR" \
    -DCMAKE_IGNORE_PATH="$JSON_DIR" "$@"
}

prints "built without --dumps, which needs nlohmann/json" configure
[[ ! -e asked ]] || fail "something was downloaded without NCCLPP_FETCH"
prints "built without --dumps" configure -DNCCLPP_FETCH=ON
grep "conda-forge nlohmann_json" asked
grep "clone .*nlohmann/json" asked
grep -q ncclpp-doctor_objects build/compile_commands.json || fail "the doctor was left out"
if grep ncclpp-doctor_dumps build/compile_commands.json; then fail "--dumps was left in"; fi
