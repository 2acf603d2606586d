# Packages the checkout that it lies in: rattler-build build --recipe cmake/conda -c conda-forge
# variants.yaml chooses the version of CUDA.

package:
  name: ncclpp
  version: 0.2.0

source:
  path: ../..

build:
  number: 0
  skip: not linux
  script:
    - >-
      cmake -S . -B conda-build -G Ninja ${CMAKE_ARGS} -DCMAKE_BUILD_TYPE=Release
      -DCUDAToolkit_ROOT="$PREFIX" -DNCCL_ROOT="$PREFIX"
      -DNCCLPP_BUILD_TESTS=OFF -DNCCLPP_BUILD_EXAMPLES=OFF -DNCCLPP_BUILD_DOCTOR=ON
    - cmake --build conda-build --parallel "$CPU_COUNT"
    - cmake --install conda-build

requirements:
  build:
    - ${{ compiler('cxx') }}
    - ${{ stdlib('c') }}
    - cmake >=3.21
    - ninja
  host:
    - cuda-version ${{ cuda_version }}.*
    - cuda-cudart-dev
    - cuda-crt-dev_${{ target_platform }}
    - nccl >=2.19
    - cli11 >=2.1
    - fmt >=9.1
    - nlohmann_json >=3.9
  # ncclpp's headers include theirs.
  run:
    - cuda-cudart-dev
    - cuda-crt-dev_${{ target_platform }}
    - nccl >=2.19
  # fmt is compiled into the doctor, and the headers suit every NCCL from 2.19 on.
  ignore_run_exports:
    from_package:
      - fmt
      - nccl

tests:
  - package_contents:
      bin:
        - ncclpp-doctor
      lib:
        - ncclpp_sim
      include:
        - ncclpp/ncclpp.hpp
  - script:
      - ncclpp-doctor --version

about:
  summary: Checked C++17 collectives over NCCL and CUDA, with deadlines
  license: MIT
  license_file: LICENSE
