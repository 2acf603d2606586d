#!/usr/bin/env bash
# Where CUDA and NCCL are found. Each function lays out a small mock machine under $work/machine,
# to which CMake's search is confined. Every mock header and library states which copy it is.
# shellcheck source=tests/packaging/common.sh
source "$(dirname "$0")/common.sh"

machine=$work/machine
unset CUDA_HOME CUDA_PATH CUDAToolkit_ROOT CONDA_PREFIX NCCL_ROOT NCCL_HOME PYTHONPATH LD_LIBRARY_PATH
cp -r "$SOURCE/tests/packaging/layout" .

# mock_library FOLDER SONAME FUNCTION COPY: as in a wheel, without the unversioned link.
mock_library() {
  mkdir -p "$1"
  echo "extern \"C\" const char* $3() { return \"$4\"; }" |
    "$CXX" -x c++ - -shared -fPIC -Wl,-soname,"$2" -o "$1/$2"
}

# mock_nccl PREFIX COPY [MINOR]
mock_nccl() {
  mkdir -p "$1/include"
  printf '#define NCCL_%s\n' "MAJOR 2" "MINOR ${3:-21}" "PATCH 5" "COPY \"$2\"" >"$1/include/nccl.h"
  mock_library "$1/lib" libnccl.so.2 nccl_copy "$2"
}

# mock_cuda PREFIX COPY [VERSION]
mock_cuda() {
  local version=${3:-12040}
  mkdir -p "$1/include/crt"
  touch "$1/include/crt/host_config.h"
  printf '%s\n' "#define CUDART_VERSION  $version" "#define CUDA_COPY \"$2\"" \
    '#include <crt/host_config.h>' >"$1/include/cuda_runtime_api.h"
  mock_library "$1/lib" "libcudart.so.${version:0:2}" cuda_copy "$2"
}

configure() {
  rm -rf build
  local package=("$PACKAGES"/prefix/lib*/cmake/ncclpp)
  "$CMAKE" -S layout -B build -Dncclpp_DIR="${package[0]}" -DCMAKE_FIND_ROOT_PATH="$machine" \
    -DCMAKE_FIND_ROOT_PATH_MODE_{INCLUDE,LIBRARY}=ONLY "$@"
}

# finds CUDA_COPY NCCL_COPY [CMAKE ARGUMENT...]: a program compiles, links and starts with them.
finds() {
  configure "${@:3}"
  "$CMAKE" --build build
  prints "CUDA $1 $1, NCCL $2 $2" build/linked
}

system_layout() {
  mock_cuda "$machine/usr/local/cuda" toolkit
  mock_nccl "$machine/usr" system
  local folder
  folder=$machine/usr/lib/$("$CXX" -print-multiarch)
  mv "$machine/usr/lib/libnccl.so.2" .
  mkdir -p "$folder"
  mv libnccl.so.2 "$folder"
  ln -s libnccl.so.2 "$folder/libnccl.so"
  finds toolkit system

  rm "$folder"/libnccl*
  prints "CUDA toolkit toolkit" build/loaded
  refuses "There is no libnccl" configure
  configure -DCOMPONENTS=loaded -DFIND_ONLY=ON
}

cuda_layout() {
  mock_cuda "$machine/opt/toolkit" toolkit
  mock_nccl "$machine/opt/toolkit" toolkit
  mv "$machine"/opt/toolkit/lib{,64}
  mock_cuda "$machine/usr/local/cuda" default
  CUDA_HOME=$machine/opt/toolkit finds toolkit toolkit
  CUDA_PATH=$machine/opt/toolkit finds toolkit toolkit
  finds toolkit toolkit -DCUDAToolkit_ROOT="$machine/opt/toolkit"
}

conda_layout() {
  mock_cuda "$machine/env/targets/$(uname -m)-linux" conda
  mock_nccl "$machine/env" conda
  mock_cuda "$machine/usr/local/cuda" toolkit
  mock_nccl "$machine/usr" system
  CONDA_PREFIX=$machine/env finds conda conda
}

wheel_layouts() {
  need python3
  local old=$machine/site12/nvidia new=$machine/site13/nvidia
  mock_cuda "$old/cuda_runtime" cu12
  mkdir -p "$old/cuda_nvcc/include"
  mv "$old/cuda_runtime/include/crt" "$old/cuda_nvcc/include"
  mock_nccl "$old/nccl" cu12
  PYTHONPATH=$machine/site12 finds cu12 cu12

  mock_cuda "$new/cu13" cu13 13000
  mock_nccl "$new/nccl" cu13
  PYTHONPATH=$machine/site13 finds cu13 cu13
}

nccl_root() {
  mock_cuda "$machine/usr/local/cuda" toolkit
  mock_nccl "$machine/usr/local/cuda" toolkit
  mock_nccl "$machine/src/nccl/build" mine
  finds toolkit mine -DNCCL_ROOT="$machine/src/nccl"
  NCCL_ROOT=$machine/src/nccl/build finds toolkit mine
  NCCL_HOME=$machine/src/nccl/build finds toolkit mine
  mock_cuda "$machine/src/nccl/build" mine
  finds mine mine -DCMAKE_PREFIX_PATH="$machine/src/nccl/build"
  refuses "set NCCL_ROOT" configure -DNCCL_ROOT="$machine/misspelt"
}

parent_target() {
  mock_cuda "$machine/usr/local/cuda" toolkit
  mock_nccl "$machine/usr/local/cuda" toolkit
  mock_nccl "$machine/third_party" parent
  local parent=(-DPARENT_PREFIX="$machine/third_party")
  finds toolkit parent "${parent[@]}" -DPARENT_TARGET=NCCL::NCCL
  finds toolkit parent "${parent[@]}" -DPARENT_TARGET=our_nccl -DNCCLPP_NCCL_TARGET=our_nccl \
    -DFROM="$SOURCE"

  mock_cuda "$machine/third_party" parent
  finds parent parent "${parent[@]}" -DPARENT_TARGET=NCCL::nccl -DPARENT_CUDART=CUDA::cudart
  finds parent parent "${parent[@]}" -DPARENT_TARGET=nccl::nccl -DPARENT_CUDART=CUDA::cudart
  finds parent parent "${parent[@]}" -DPARENT_TARGET=nccl \
    -D{PARENT_CUDART,NCCLPP_CUDART_TARGET}=CUDA::cudart_static
}

headers_only() {
  # The simulator must match CUDA's major version, so these are the real headers.
  local folder folders
  IFS=: read -ra folders <<<"$VENDOR_INCLUDES"
  mkdir -p "$machine/usr/local/cuda/include"
  for folder in "${folders[@]}"; do cp -rsn "$folder"/. "$machine/usr/local/cuda/include" || true; done
  refuses "COMPONENTS sim" configure
  configure -DCOMPONENTS=sim -DFIND_ONLY=ON
  refuses "libcudart_not_found" configure -DCOMPONENTS=sim
}

refusals() {
  refuses "CUDA 12.0 or later" configure
  mock_cuda "$machine/usr/local/cuda" toolkit 11080
  mock_nccl "$machine/usr" system
  refuses "CUDA 12.0 or later" configure
  mock_cuda "$machine/usr/local/cuda" toolkit 99000
  refuses "this is CUDA 99.0" configure -DCOMPONENTS=sim
  refuses "no component simulator" configure -DCOMPONENTS=simulator
  mock_nccl "$machine/usr" system 18
  refuses "NCCL 2.19 or later" configure
}

"$1"
