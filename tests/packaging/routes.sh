#!/usr/bin/env bash
# The ways to take ncclpp in, one function each. Every program is run on the simulator.
# shellcheck source=tests/packaging/common.sh
source "$(dirname "$0")/common.sh"

vendors=(-DCUDAToolkit_ROOT="$CUDA_INCLUDE/.." -DNCCL_ROOT="$NCCL_INCLUDE/..")
IFS=: read -ra vendor_flags <<<"-I${VENDOR_INCLUDES//:/:-I}"
simulator=("$PACKAGES"/prefix/lib*/libncclpp_sim.so)
sum="4 ranks sum to 10"
export NCCLPP_SIM_DEVICES=4
compile_once=$SOURCE/tests/packaging/compile_once.sh
export CMAKE_CXX_COMPILER_LAUNCHER=$compile_once
cp -r "$SOURCE/tests/packaging/consumer" .

consume() {
  "$CMAKE" -S consumer -B build "${vendors[@]}" -Dfmt_DIR="$FMT_DIR" "$@"
  "$CMAKE" --build build
}

# Where there is nvcc, two of the routes also build consumer/kernels.
kernels=$(type -P nvcc >/dev/null && echo ON || echo OFF)
kernels_run() {
  [[ $kernels == ON ]] || return 0
  local program
  for program in default named_runtime; do
    prints "cannot launch the kernel fill(float*, float)" "build/kernels/$program"
    prints "the kernels' values sum to 10" "build/kernels/$program"
  done
  refuses cudaIpcCloseMemHandle "$CMAKE" --build build --target missing_function
}

add_single_header() { (cd consumer && "$CMAKE" -DOUTPUT=ncclpp.hpp -P "$SOURCE/cmake/amalgamate.cmake"); }

# The fixture: an installation and the packages, from a plain configure on a machine without fmt or
# any other library. .ci/packages.sh makes those that have the doctor.
build_packages() {
  rm -rf "$PACKAGES"
  "$CMAKE" -S "$SOURCE" -B build "${vendors[@]}" -DCMAKE_BUILD_TYPE=None \
    -DCMAKE_DISABLE_FIND_PACKAGE_{fmt,Catch2,CLI11,nlohmann_json}=ON
  "$CMAKE" --build build
  "$CMAKE" --install build --prefix "$work/installed"
  prints "lacks ncclpp-doctor" "$CPACK" --config build/CPackConfig.cmake -B "$PACKAGES"
  mv installed "$PACKAGES/prefix"
}

moved_prefix() {
  cp -a "$PACKAGES/prefix" "another place"
  if grep -rF -e "$SOURCE/include" -e "$CUDA_INCLUDE" "another place"/lib*/cmake; then
    fail "the CMake package holds a path of this machine"
  fi
  consume -DROUTE=find_package -DCMAKE_PREFIX_PATH="$work/another place" -DKERNELS="$kernels"
  prints "$sum" build/simulated
  kernels_run
}

add_subdirectory() {
  consume -DROUTE=add_subdirectory -DFROM="$SOURCE" -DSIMULATOR="${simulator[0]}"
  prints "$sum" build/simulated
  # A guest builds nothing, changes none of its host's settings, and installs nothing.
  [[ -z $(find build/ncclpp -name '*.o') ]] || fail "a subproject compiled something"
  prints "CMAKE_BUILD_TYPE:STRING=" grep -x "CMAKE_BUILD_TYPE:STRING=" build/CMakeCache.txt
  "$CMAKE" --install build --prefix "$work/installed"
  [[ ! -e installed ]] || fail "a subproject installed files"
}

fetch_content() {
  need git
  # A repository of the files as they are now: the tree may have changes, or no history.
  git init --quiet origin
  cp -r "$SOURCE"/{CMakeLists.txt,LICENSE,cmake,include,tests} origin
  git -C origin add .
  git -C origin -c user.name=test -c user.email=test@localhost commit --quiet --message Release
  git -C origin tag release
  consume -DROUTE=FetchContent -DFROM="file://$work/origin" -DNCCLPP_BUILD_SIM=ON -DKERNELS="$kernels" \
    -DSOURCES=one_buffer.cpp
  prints "GPU 3 holds 7" build/simulated
  kernels_run
}

single_header() {
  add_single_header
  "$CXX" -std=c++17 -Wall -Wextra -Wpedantic -Wconversion -Werror "${vendor_flags[@]/#-I/-isystem}" \
    consumer/main.cpp consumer/sum.cpp "${simulator[0]}" -o program
  LD_LIBRARY_PATH=$(dirname "${simulator[0]}") prints "$sum" ./program
}

separate() {
  consume -DROUTE=find_package -DCMAKE_PREFIX_PATH="$PACKAGES/prefix" -DALSO=separate
  prints "$sum" build/simulated
  nm --demangle "$(find build/CMakeFiles/program.dir -name '*.o')" >symbols
  grep -q 'U ncclpp::v[0-9_]*::detail::open_team' symbols || fail "the program has its own open_team"
  if grep watchdog symbols; then fail "the program compiled the watchdog"; fi
}

separate_single_header() {
  add_single_header
  printf '#define NCCLPP_IMPLEMENTATION\n#include "ncclpp.hpp"\n' >consumer/ncclpp.cpp
  "$CXX" -std=c++17 -DNCCLPP_SEPARATE_COMPILATION "${vendor_flags[@]}" consumer/{main,sum,ncclpp}.cpp \
    "${simulator[0]}" -o program
  LD_LIBRARY_PATH=$(dirname "${simulator[0]}") prints "$sum" ./program
}

nvcc() {
  type -P nvcc >/dev/null || skip "nvcc is not installed"
  add_single_header
  {
    echo '#include "sum.cpp"'
    echo '__global__ void halve(float* x) { x[threadIdx.x] /= 2; }'
    echo 'void launch(ncclpp::device_buffer<float>& x, ncclpp::stream& s) {'
    echo '  halve<<<1, 32, 0, s.native()>>>(x.data());'
    echo '}'
  } >consumer/kernel.cu
  # PyTorch's extensions are built with the first flag, and Thrust's users often add the second.
  command nvcc --expt-relaxed-constexpr --extended-lambda \
    -std=c++17 -Werror all-warnings -Xcompiler -Wall,-Wextra,-Werror \
    -I"$NCCL_INCLUDE" -c consumer/kernel.cu
}

# A build that knows nothing of the simulator, and names only the vendors' libraries.
unchanged_build() {
  type -P nvcc >/dev/null || skip "nvcc is not installed"
  local folder=${simulator[0]%/*} libraries=("$NCCL_LIBRARY" "$CUDART_LIBRARY")
  cat >devices.cpp <<<'#include <ncclpp/cuda/stream.hpp>
    #include <cstdio>
    int main() try {
      const ncclpp::stream on_gpu_3{ncclpp::device{3}};
      int version = 0;
      if (ncclGetVersion(&version) == ncclSuccess) std::puts("there is a GPU 3");
    } catch (const ncclpp::error& e) {
      std::puts(e.what());
    }'
  "$CXX" -std=c++17 -I"$SOURCE/include" "${vendor_flags[@]}" -c devices.cpp
  command nvcc devices.o -L"$folder/ncclpp-sim" -lnccl -o relinked
  LD_LIBRARY_PATH=$folder prints "there is a GPU 3" ./relinked

  [[ -f $NCCL_LIBRARY && -f $CUDART_LIBRARY ]] || skip "this machine has no libnccl and libcudart"
  "$CXX" devices.o "${libraries[@]}" -o shared_runtime
  command nvcc devices.o -Xlinker "$NCCL_LIBRARY" -o static_runtime
  local preloaded=(env LD_PRELOAD="${simulator[0]}" LD_LIBRARY_PATH="${NCCL_LIBRARY%/*}:${CUDART_LIBRARY%/*}")
  prints "there is a GPU 3" "${preloaded[@]}" ./shared_runtime
  # With a real driver, the static runtime would find that.
  [[ -e /dev/nvidiactl ]] || prints "calls a static copy of the CUDA runtime" "${preloaded[@]}" ./static_runtime
}

pkg_config() {
  need pkg-config
  cp -a "$PACKAGES/prefix" prefix
  local flags folder=(prefix/lib*/pkgconfig)
  export PKG_CONFIG_PATH=$work/${folder[0]}
  pkg-config --validate ncclpp ncclpp-sim
  read -ra flags <<<"$(pkg-config --cflags ncclpp)"
  cat consumer/{main,sum}.cpp >consumer/program.cpp
  "$compile_once" "$CXX" -std=gnu++17 -c consumer/program.cpp -o program.o "${flags[@]}"

  read -ra flags <<<"$(pkg-config --libs ncclpp-sim)"
  "$CXX" program.o "${flags[@]}" -o simulated
  LD_LIBRARY_PATH=$(pkg-config --variable libdir ncclpp-sim) prints "$sum" ./simulated

  read -ra flags <<<"$(pkg-config --libs ncclpp)"
  [[ ${flags[*]} == *libnccl*libcudart* ]] || skip "this machine has no libnccl and libcudart to link"
  "$CXX" program.o "${flags[@]}" -o real
}

use_unpacked() {
  diff -r "$PACKAGES/prefix/include" "$1/include"
  consume -DROUTE=find_package -DCMAKE_PREFIX_PATH="$1" -DSOURCES=one_buffer.cpp
  prints "$1" grep ncclpp_DIR build/CMakeCache.txt
  prints "GPU 3 holds 7" build/simulated
}

tarball() {
  mkdir unpacked
  tar -xf "$PACKAGES"/ncclpp-*.tar.gz -C unpacked --strip-components 1
  use_unpacked "$work/unpacked"
}

deb() {
  need dpkg-shlibdeps
  prints "libstdc++6" dpkg-deb --field "$PACKAGES"/ncclpp_*.deb Depends
  dpkg-deb --extract "$PACKAGES"/ncclpp_*.deb unpacked
  use_unpacked "$work/unpacked/usr"
}

"$1"
