#!/usr/bin/env bash
# Compiles each path of v0.1/header_paths.txt alone, and asks for its names.
#
#   header_paths.sh COMPILER INCLUDE_FOLDERS...      each argument may be a CMake list
set -euo pipefail
list=$(dirname "${BASH_SOURCE[0]}")/v0.1/header_paths.txt
headers=$(dirname "${BASH_SOURCE[0]}")/../../include
IFS=';' read -ra folders < <(IFS=';' && echo "${*:2}")
compiler=("$1" -std=c++17 -DNCCLPP_SEPARATE_COMPILATION -DOMPI_SKIP_MPICXX "${folders[@]/#/-I}")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# Most of the time would go on other projects' headers, so they are compiled once. Either compiler
# finds others.hpp.gch by itself.
printf '#include <%s>\n' algorithm array atomic chrono condition_variable deque functional map \
  memory mutex optional set stdexcept string thread vector cuda_runtime_api.h cuda_bf16.h \
  cuda_fp16.h cuda_fp8.h nccl.h >"$work/others.hpp"
"${compiler[@]}" -x c++-header "$work/others.hpp" -o "$work/others.hpp.gch"

# program PATH NAME...
program() {
  local name
  echo "#include <$1>"
  echo "namespace ncclpp::check {"
  for name in "${@:2}"; do
    case $name in
      NCCLPP_*) echo "static_assert($name >= 0);" ;;
      ncclpp_*) echo "using ::${name%()};" ;;
      *'()') echo "using ncclpp::${name%()};" ;;
      *[^a-z_:]*) echo "static_assert(sizeof($name) > 0);" ;;
      *) echo "static_assert(sizeof(ncclpp::$name) > 0);" ;;
    esac
  done
  echo "}"
}

declare -A needs=([ncclpp/mpi.hpp]=mpi.h [ncclpp/nvtx.hpp]=nvtx3/nvToolsExt.h)
# Many old paths hold the same one line. Files with equal contents are compiled together.
declare -A programs paths
while read -ra words; do
  path=${words[0]}
  if [[ -v needs[$path] ]] &&
    ! "${compiler[@]}" -E -x c++ - <<<"#include <${needs[$path]}>" &>/dev/null; then
    echo "left out: $path needs ${needs[$path]}, which is not installed"
    continue
  fi
  contents=$path
  if [[ -f $headers/$path ]]; then contents=$(sha256sum <"$headers/$path"); fi
  programs[$contents]+=$(program "${words[@]}")$'\n'
  paths[$contents]+=" $path"
done < <(grep '^[a-z]' "$list")

passed=0 failed=0
for contents in "${!programs[@]}"; do
  if "${compiler[@]}" -include "$work/others.hpp" -fsyntax-only -x c++ - <<<"${programs[$contents]}"; then
    passed=$((passed + 1))
  else
    echo "FAILED:${paths[$contents]}"
    failed=$((failed + 1))
  fi
done
echo "$passed headers passed, $failed failed"
((passed > 0 && failed == 0))
