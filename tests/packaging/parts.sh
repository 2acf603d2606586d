#!/usr/bin/env bash
# What a configure puts into an installation, one function each. Nothing is compiled.
# shellcheck source=tests/packaging/common.sh
source "$(dirname "$0")/common.sh"

configure() {
  "$CMAKE" -S "$SOURCE" -B build -DCUDAToolkit_ROOT="$CUDA_INCLUDE/.." -DNCCL_ROOT="$NCCL_INCLUDE/.." \
    -Dfmt_DIR="$FMT_DIR" -DCLI11_DIR="$CLI11_DIR" -Dnlohmann_json_DIR="$JSON_DIR" -DNCCLPP_GPU=OFF "$@"
}

installs() { grep -rq --include cmake_install.cmake "bin/$1\"" build; }

need_the_doctors_libraries() {
  [[ -d $FMT_DIR && -d $CLI11_DIR && -d $JSON_DIR ]] || skip "needs fmt, CLI11 and nlohmann/json installed"
}

missing_libraries() {
  need_the_doctors_libraries
  configure -DCMAKE_DISABLE_FIND_PACKAGE_{fmt,Catch2}=ON >said
  grep "leaves out the tests, for lack of fmt 9.1 or later and Catch2" said
  grep "leaves out the examples and benchmarks, for lack of fmt" said
  grep "leaves out ncclpp-doctor, for lack of fmt" said

  # The same build folder notices what has been installed since.
  configure -DCMAKE_DISABLE_FIND_PACKAGE_fmt=OFF -DCMAKE_DISABLE_FIND_PACKAGE_CLI11=ON >said
  if grep "leaves out the examples" said; then fail "fmt was not noticed"; fi
  for part in ncclpp-doctor ncclpp-bench "the workloads"; do
    grep "leaves out $part, for lack of CLI11" said
  done
  refuses "cannot build ncclpp-doctor without CLI11" configure -DNCCLPP_BUILD_DOCTOR=ON
}

doctor_without_examples() {
  need_the_doctors_libraries
  configure -DNCCLPP_BUILD_{TESTS,EXAMPLES}=OFF | tee said
  if grep -q "lack of libcudart" said; then skip "this machine has no libcudart to link"; fi
  installs ncclpp-doctor || fail "the doctor is not installed"
  if installs ncclpp-bench; then fail "the benchmark is installed"; fi
}

# The Conan recipe reads the version from the headers, which these two cannot.
recipe_versions() {
  grep -Fx "  \"version\": \"$VERSION\"," "$SOURCE/cmake/vcpkg/ncclpp/vcpkg.json"
  grep -Fx "  version: $VERSION" "$SOURCE/cmake/conda/recipe.yaml"
}

"$1"
