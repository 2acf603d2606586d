#!/usr/bin/env bash
# Builds ncclpp's packages from this checkout. With each, a project outside the checkout is built
# and run on the simulator, and the doctor reads a dump. It takes minutes, so .ci/run leaves it out.
#
#   .ci/packages.sh [cpack] [vcpkg] [conan] [conda]     (default: all)
#
# It needs what `.ci/run setup` installs, and micromamba, and downloads the package managers into
# build/deps. vcpkg and Conan are given this machine's fmt, CLI11 and nlohmann/json, so that they
# need no network. See cmake/run.sh for the settings.
# shellcheck disable=SC2317  # the routes are called by name
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# shellcheck source=cmake/run.sh
source "$root/cmake/run.sh"
# shellcheck source=.ci/setup.sh
source "$root/.ci/setup.sh"
# shellcheck source=tests/packaging/common.sh
source "$root/tests/packaging/common.sh"

export CMAKE_GENERATOR=Ninja CMAKE_BUILD_PARALLEL_LEVEL=$jobs NCCLPP_SIM_DEVICES=4
conda_forge=(--yes --quiet --override-channels --channel conda-forge)

# use_from_conda_forge PACKAGE: sets $tool to its prefix.
use_from_conda_forge() {
  have micromamba || die "$1 comes from conda-forge, which needs micromamba"
  tool=$downloads/$1
  once "$tool" micromamba create --prefix "$tool" "${conda_forge[@]}" "$1"
}

# consume PREFIX [CMAKE ARGUMENT...]: PREFIX is where ncclpp must turn out to be.
consume() {
  "${run_in[@]}" cmake -S consumer -B consumer/build -DROUTE=find_package "${@:2}"
  prints "=$1/" grep ncclpp_DIR consumer/build/CMakeCache.txt
  "${run_in[@]}" cmake --build consumer/build
  prints "4 ranks sum to 10" consumer/build/simulated
  [[ -x consumer/build/real ]] || fail "nothing was linked with the real CUDA and NCCL"
}

check_doctor() {
  mkdir -p dumps
  cp "$root/tests/dumps/dump_v1.json" dumps
  prints '"format":"ncclpp-dump-report"' "$1" --dumps dumps --json
  readelf --dynamic "$1" >needed
  if grep -E 'NEEDED.*lib(fmt|nccl)' needed; then fail "the doctor would not start without it"; fi
}

route_cpack() {
  cmake -S "$root" -B build -DNCCLPP_BUILD_TESTS=OFF -DNCCLPP_BUILD_EXAMPLES=OFF
  cmake --build build
  cpack --config build/CPackConfig.cmake -B packages
  dpkg-deb --extract packages/ncclpp_*.deb deb
  check_doctor deb/usr/bin/ncclpp-doctor
  mkdir tarball
  tar -xf packages/ncclpp-*.tar.gz -C tarball --strip-components 1
  check_doctor tarball/bin/ncclpp-doctor
  consume "$PWD/tarball" -DCMAKE_PREFIX_PATH="$PWD/tarball"
}

route_vcpkg() {
  use_from_conda_forge vcpkg
  export VCPKG_ROOT=$tool/share/vcpkg VCPKG_FORCE_SYSTEM_BINARIES=1 VCPKG_DISABLE_METRICS=1
  export VCPKG_OVERLAY_PORTS=$root/cmake/vcpkg VCPKG_BINARY_SOURCES=clear VCPKG_MAX_CONCURRENCY=$jobs
  echo '{"dependencies": ["ncclpp"]}' >consumer/vcpkg.json
  local port install=("$tool/bin/vcpkg" install --no-downloads --x-manifest-root=consumer
    --x-install-root=installed --x-buildtrees-root=buildtrees --x-packages-root=packages)
  # vcpkg has every port that ours depends on.
  prints nlohmann-json "${install[@]}" --dry-run
  for port in cli11 fmt nlohmann-json; do
    mkdir -p "system/$port"
    echo "{\"name\": \"$port\", \"version\": \"0\"}" >"system/$port/vcpkg.json"
    echo 'set(VCPKG_POLICY_EMPTY_PACKAGE enabled)' >"system/$port/portfile.cmake"
  done
  "${install[@]}" --overlay-ports=system --enforce-port-checks
  check_doctor installed/*/tools/ncclpp/ncclpp-doctor
  consume "$PWD/installed" -DCMAKE_TOOLCHAIN_FILE="$VCPKG_ROOT/scripts/buildsystems/vcpkg.cmake" \
    -DVCPKG_INSTALLED_DIR="$PWD/installed" -DVCPKG_MANIFEST_INSTALL=OFF
}

route_conan() {
  once "$downloads/conan" make_venv "$downloads/conan" conan==2.34.0
  export PATH=$PATH:$downloads/conan/bin CONAN_HOME=$PWD/home
  conan profile detect
  cat >>home/profiles/default <<END
[platform_requires]
cli11/$(pkg-config --modversion CLI11)
fmt/$(pkg-config --modversion fmt)
nlohmann_json/$(pkg-config --modversion nlohmann_json)
[conf]
tools.build:jobs=$jobs
tools.cmake.cmaketoolchain:generator=Ninja
END
  conan create "$root/cmake/conan" --no-remote
  printf '%s\n' '[requires]' 'ncclpp/[>=0.2]' '[generators]' CMakeDeps CMakeToolchain >consumer/conanfile.txt
  conan install consumer --no-remote --output-folder generated
  consume "$CONAN_HOME" -DCMAKE_TOOLCHAIN_FILE="$PWD/generated/conan_toolchain.cmake" \
    -DCMAKE_BUILD_TYPE=Release
  check_doctor "$(bash -c 'source generated/conanrun.sh && command -v ncclpp-doctor')"
}

route_conda() {
  use_from_conda_forge rattler-build
  CPU_COUNT=$jobs "$tool/bin/rattler-build" build --recipe "$root/cmake/conda" --channel conda-forge \
    --output-dir output --package-format conda:3 --log-style plain
  micromamba create --prefix "$PWD/environment" --channel "$PWD/output" "${conda_forge[@]}" \
    ncclpp gxx_linux-64=14 fmt
  check_doctor environment/bin/ncclpp-doctor
  run_in=(micromamba run --prefix "$PWD/environment")
  consume "$PWD/environment" -DCMAKE_PREFIX_PATH="$PWD/environment"
  prints "=$PWD/environment/" grep NCCL_LIBRARY: consumer/build/CMakeCache.txt
  prints "=$PWD/environment/" grep CUDARuntime_LIBRARY: consumer/build/CMakeCache.txt
}

(($#)) || set -- cpack vcpkg conan conda
for route; do
  [[ $(type -t "route_$route") == function ]] || die "the routes are: cpack vcpkg conan conda"
done
for route; do
  (
    mkdir "$route" && cd "$route"
    cp -r "$root/tests/packaging/consumer" .
    run_in=()
    "route_$route"
  )
  echo "==== $route: the package was built and used"
done
