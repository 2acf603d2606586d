#!/usr/bin/env bash
# Tests that only compile: compile.sh misuse|neighbours|macros|light|cccl
# Needs CXX, and VENDOR_INCLUDES with colons between the folders.
set -euo pipefail
export LC_ALL=C
cd "$(dirname "${BASH_SOURCE[0]}")"
headers=../../include
includes=(-I "$headers")
IFS=: read -ra folders <<<"$VENDOR_INCLUDES"
for folder in "${folders[@]}"; do includes+=(-isystem "$folder"); done

fail() {
  echo "FAILED: $*" >&2
  exit 1
}

check_syntax() {
  "$CXX" -fsyntax-only -Wall -Wextra -Wpedantic -Wconversion -Werror "${includes[@]}" "$@"
}

misuse() {
  local said line text count flags=(-std=c++17 -DNCCLPP_SEPARATE_COMPILATION)
  check_syntax "${flags[@]}" -DCONTROL misuse.cpp
  if said=$(check_syntax "${flags[@]}" misuse.cpp 2>&1); then fail "the mistakes compile"; fi
  echo "$said"
  while IFS=: read -r line _; do
    grep -q "misuse.cpp:$line:" <<<"$said" || fail "line $line compiles"
  done < <(grep -n '^  EITHER' misuse.cpp)
  while read -r count text; do
    (($(grep 'error: ' <<<"$said" | grep -cF "$text") >= count)) || fail "not said $count times: $text"
  done < <(sed -n 's|^  // error: ||p' misuse.cpp | sort | uniq -c)
}

neighbours() {
  check_syntax -std=c++20 -I bundled neighbours.cpp
  check_syntax -std=c++20 -I bundled -DNCCLPP_FIRST neighbours.cpp
}

macros() {
  # Line markers tell which file made or removed each macro.
  local ours
  ours=$(echo '#include <ncclpp/ncclpp.hpp>' | "$CXX" -std=c++17 "${includes[@]}" -E -dD -x c++ - |
    awk '/^# [0-9]/ { ours = index($3, "/include/ncclpp/") } ours && /^#(define|undef)/ { print $2 }')
  grep -qx NCCLPP_VERSION_MAJOR <<<"$ours" || fail "found none of ncclpp's macros"
  if grep -v '^NCCLPP_' <<<"$ours"; then fail "these macros have no prefix"; fi
  # The opt-in headers and the branches not taken, too.
  if grep -rE '^\s*#\s*(define|undef)\s' "$headers/ncclpp" | grep -vE '(define|undef)\s+NCCLPP_'; then
    fail "these macros have no prefix"
  fi
  if grep -rE '\bNDEBUG\b|\bassert\(|__cplusplus|__cpp_' "$headers/ncclpp"; then
    fail "these lines depend on NDEBUG or the language version"
  fi
}

light() {
  local flag symbols said object
  object=$(mktemp)
  for flag in -UNCCLPP_NO_RUNTIME -DNCCLPP_NO_RUNTIME; do
    "$CXX" -std=c++17 "$flag" "${includes[@]}" -c light_library.cpp -o "$object"
    symbols=$(nm --demangle "$object")
    rm "$object"
    grep -q 'detail::launch_all_reduce' <<<"$symbols" || fail "found none of ncclpp's symbols"
    if grep -m3 -E 'watchdog|call_tracker|owned_comm::|analyzer| U (socket|pthread_create)$' <<<"$symbols"; then
      fail "with $flag, a file of calls compiles the runtime"
    fi
  done
  if said=$(check_syntax -std=c++17 -include ncclpp/communicator.hpp -x c++ - 2>&1 \
    <<<'auto made = ncclpp::communicator::adopt(nullptr);'); then
    fail "a communicator can be made without the runtime"
  fi
  grep -q 'making a communicator needs the runtime' <<<"$said" || fail "the error is unclear: $said"
}

cccl() {
  if ! type -P nvcc >/dev/null; then
    echo "SKIPPED: nvcc is not installed"
    exit 77
  fi
  # nvcc brings its own CUDA headers, and only NCCL's are added.
  local nccl=()
  for folder in "${folders[@]}"; do
    if [[ -f $folder/nccl.h ]]; then nccl=(-Xcompiler "-idirafter,$folder"); fi
  done
  # The packaging tests put the function bodies through nvcc.
  nvcc -std=c++17 -Werror all-warnings -DNCCLPP_SEPARATE_COMPILATION -I "$headers" "${nccl[@]}" \
    -c cccl.cu -o /dev/null
}

"$1"
