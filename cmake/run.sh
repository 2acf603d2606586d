# shellcheck shell=bash
# What tests/run and examples/run share. Expects $root, the top of the source tree.
#
#   NCCLPP_BUILD_DIR    holds the builds and the downloads (default: build/)
#   NCCLPP_JOBS         how many compilers run at once (default: one per core)
#   NCCLPP_CMAKE_ARGS   more arguments for configuring, such as -DNCCL_ROOT=/opt/nccl

builds=$(realpath -m "${NCCLPP_BUILD_DIR:-${root:?}/build}")
jobs=${NCCLPP_JOBS:-$(nproc)}

have() { command -v "$1" >/dev/null; }

die() {
  echo "error: $*" >&2
  exit 1
}

cmake_is_usable() {
  have cmake && printf '3.21\n%s\n' "$(cmake --version | awk 'NR == 1 { print $3 }')" | sort -CV
}

# Makes sure of a compiler, CMake and a build tool. The last two can come from pip.
find_tools() {
  have "${CXX:-c++}" || die "no C++ compiler: install g++ or clang, or set CXX"
  local tools=$builds/deps/tools
  PATH=$tools/cmake/data/bin:$tools/bin:$PATH
  if ! cmake_is_usable || ! { have ninja || have make; }; then
    echo "Downloading CMake and Ninja into $tools"
    python3 -m pip install --quiet --upgrade --target "$tools" cmake ninja ||
      die "install CMake 3.21 or later and Ninja, or Python's pip to download them"
    hash -r
  fi
}

# configure FOLDER [CMAKE ARGUMENT...]: also sets $backend (gpu or simulator) and $backend_reason.
configure() {
  local folder=$1 extra=() arguments=()
  shift
  find_tools
  if [[ ! -f $folder/CMakeCache.txt ]]; then
    if have ninja; then arguments+=(-G Ninja); fi
    if have ccache; then arguments+=(-DCMAKE_CXX_COMPILER_LAUNCHER=ccache); fi
  fi
  read -ra extra <<<"${NCCLPP_CMAKE_ARGS:-}"
  cmake -S "$root" -B "$folder" -DNCCLPP_FETCH=ON -DNCCLPP_FETCH_DIR="$builds/deps" \
    "${arguments[@]}" "$@" "${extra[@]}"
  # shellcheck disable=SC2034
  read -r backend backend_reason <"$folder/backend.txt"
}

# build FOLDER TARGET: goes on after an error, so that one run shows them all.
build() {
  local keep_going=(-k)
  if [[ -f $1/build.ninja ]]; then keep_going+=(0); fi
  cmake --build "$1" --parallel "$jobs" --target "$2" -- "${keep_going[@]}"
}
