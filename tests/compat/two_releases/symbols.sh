#!/usr/bin/env bash
# symbols.sh LIBRARY LIBRARY: no symbol of ncclpp's is defined by both, so none can be shared.
set -euo pipefail
ours() { nm --dynamic --defined-only --format=posix "$1" | awk '/ncclpp/ { print $1 }' | sort -u; }
[[ -n $(ours "$1") && -n $(ours "$2") ]] || { echo "FAILED: a library exports nothing" && exit 1; }
common=$(comm -12 <(ours "$1") <(ours "$2"))
[[ -z $common ]] || { echo "FAILED: both define: $common" && exit 1; }
