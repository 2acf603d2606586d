#!/usr/bin/env bash
# examples/run finds a target for every name in docs/tools.md. The builds are dry runs.
set -euo pipefail
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
command -v ninja >/dev/null || { echo "SKIPPED: needs Ninja" && exit 77; }

mkdir "$work/bin"
cat >"$work/bin/cmake" <<'END'
#!/bin/sh
[ "$1" = --build ] || exec "$CMAKE" "$@"
ninja -C "$2" -t query "$6" >/dev/null && mkdir -p "$2/bin" && ln -sf /bin/true "$2/bin/$6"
END
chmod +x "$work/bin/cmake"
export PATH=$work/bin:$PATH NCCLPP_BUILD_DIR=$work/build
export NCCLPP_CMAKE_ARGS="-DNCCLPP_GPU=OFF -Dfmt_DIR=$FMT_DIR -DCLI11_DIR=$CLI11_DIR"
NCCLPP_CMAKE_ARGS+=" -Dnlohmann_json_DIR=$JSON_DIR"

for name in quick_start quick_start_job stuck_rank peer_access porting single_header doctor bench \
  side_channel_bench; do
  "$SOURCE/examples/run" "$name" 2>&1 | grep "^Running $name on the simulator"
done
for refused in jacobi:"cannot run" fused_product:"cannot run" workloads:"no example"; do
  said=$("$SOURCE/examples/run" "${refused%:*}" 2>&1) && exit 1
  grep "${refused#*:}" <<<"$said"
done
