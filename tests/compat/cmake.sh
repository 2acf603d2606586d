#!/usr/bin/env bash
# What release 0.1's manual says of CMake and tests/packaging does not cover, one function each.
# shellcheck source=tests/packaging/common.sh
source "$(dirname "$0")/../packaging/common.sh"

found=(-DCUDAToolkit_ROOT="$CUDA_INCLUDE/.." -DNCCL_ROOT="$NCCL_INCLUDE/.." -Dfmt_DIR="$FMT_DIR"
  -DCLI11_DIR="${CLI11_DIR:-}" -Dnlohmann_json_DIR="${JSON_DIR:-}")
library_alone=(-DNCCLPP_BUILD_{TESTS,EXAMPLES,SIM}"=OFF")

consumer() { "$CMAKE" -S "$SOURCE/tests/compat/v0.1/consumer" -B consumer "${found[@]}" "$@"; }
configure() { "$CMAKE" -S "$SOURCE" -B build -DCMAKE_EXPORT_COMPILE_COMMANDS=ON "$@"; }
compiles() { grep -q -e "$1" build/compile_commands.json; }

check_headers_target() {
  "$CMAKE" --build consumer --target on_headers
  consumer/on_headers
  readelf --dynamic consumer/on_headers >needed
  if grep -E 'libnccl|libcudart' needed; then fail "ncclpp::headers links a vendor's library"; fi
}

package() {
  configure "${found[@]}" "${library_alone[@]}"
  "$CMAKE" --install build --prefix "$work/prefix"
  consumer -DCMAKE_PREFIX_PATH="$work/prefix" -DVERSION=0.1
  check_headers_target

  need pkg-config
  local folder=("$work"/prefix/lib*/pkgconfig)
  export PKG_CONFIG_PATH=${folder[0]}
  prints "-DTHEIRS" pkg-config --cflags --define-variable=vendor_cflags=-DTHEIRS ncclpp
  prints "-ltheirs" pkg-config --libs --define-variable=vendor_libs=-ltheirs ncclpp
}

subproject() {
  consumer -DFROM="$SOURCE"
  check_headers_target
  for option in BUILD_SIM BUILD_EXAMPLES BUILD_TESTS INSTALL FETCH WERROR; do
    prints "=OFF" grep "^NCCLPP_$option:" consumer/CMakeCache.txt
  done
  consumer -DNCCLPP_INSTALL=ON
  "$CMAKE" --install consumer --prefix "$work/prefix"
  [[ -f prefix/include/ncclpp/ncclpp.hpp ]] || fail "NCCLPP_INSTALL installed no headers"
}

# Installs this tree under made-up later versions.
later_versions() {
  local version major minor patch header
  mkdir tree
  cp -r "$SOURCE"/{CMakeLists.txt,LICENSE,cmake,include} tree
  header=$(grep -rl '^#define NCCLPP_VERSION_MAJOR' tree/include/ncclpp)
  for version in 0.10.3 1.0.0 12.3.4; do
    IFS=. read -r major minor patch <<<"$version"
    sed -Ei -e "s/^(#define NCCLPP_VERSION_MAJOR) .*/\1 $major/" \
      -e "s/^(#define NCCLPP_VERSION_MINOR) .*/\1 $minor/" \
      -e "s/^(#define NCCLPP_VERSION_PATCH) .*/\1 $patch/" "$header"
    SOURCE=tree configure "${found[@]}" "${library_alone[@]}"
    rm -rf prefix
    "$CMAKE" --install build --prefix "$work/prefix" >/dev/null
    for wanted in 0.1 "$version"; do
      prints "Found ncclpp $version." consumer -DCMAKE_PREFIX_PATH="$work/prefix" -DVERSION="$wanted"
    done
    for wanted in "$major.$minor.$((patch + 1))" "$((major + 1))"; do
      refuses "version: $version" consumer -DCMAKE_PREFIX_PATH="$work/prefix" -DVERSION="$wanted"
    done
  done
}

options() {
  configure "${found[@]}" -DNCCLPP_BUILD_TESTS=OFF -DNCCLPP_ONLY="examples/bench;examples/porting.cpp"
  for setting in BUILD_SIM:BOOL=ON BUILD_EXAMPLES:BOOL=ON INSTALL:BOOL=ON FETCH:BOOL=OFF \
    WERROR:BOOL=OFF GPU:STRING=AUTO; do
    grep -x "NCCLPP_$setting" build/CMakeCache.txt
  done
  compiles ncclpp-bench || fail "NCCLPP_ONLY left out the benchmark"
  compiles porting || fail "NCCLPP_ONLY left out an example"
  if compiles 'doctor\|side_channel_bench\|stuck_rank'; then fail "NCCLPP_ONLY took too much"; fi
  if compiles -Werror; then fail "warnings are errors by default"; fi

  prints "programs on: gpu" configure -DNCCLPP_GPU=ON -DNCCLPP_WERROR=ON
  compiles -Werror || fail "NCCLPP_WERROR has no effect"
  prints "programs on: simulator" configure -DNCCLPP_GPU=OFF -DNCCLPP_INSTALL=OFF
  "$CMAKE" --install build --prefix "$work/prefix"
  [[ ! -e prefix ]] || fail "files were installed with NCCLPP_INSTALL off"
}

# On a machine without CUDA, and with a python3 that only notes what pip is asked for.
fetch() {
  mkdir bin machine
  printf '#!/bin/sh\necho "$*" >>"%s"\nexit 1\n' "$work/asked" >bin/python3
  chmod +x bin/python3
  touch asked
  export PATH=$work/bin:$PATH
  unset CUDAToolkit_ROOT
  local bare=("${library_alone[@]}" -DCMAKE_FIND_ROOT_PATH="$work/machine"
    -DCMAKE_FIND_ROOT_PATH_MODE_{INCLUDE,LIBRARY}"=ONLY" -DNCCLPP_FETCH_DIR="$work/downloads")
  refuses "CUDA 12.0 or later" configure "${bare[@]}"
  if grep "pip install" asked; then fail "pip was called without NCCLPP_FETCH"; fi
  refuses "CUDA 12.0 or later" configure "${bare[@]}" -DNCCLPP_FETCH=ON
  grep "pip install.* $work/downloads/.*nvidia-cuda-runtime" asked
}

"$1"
