# shellcheck shell=bash
# shellcheck disable=SC2034  # .ci/run reads what these functions set
# Installs what .ci/run needs on Debian 12. Each function does nothing the second time.

system_packages=(
  g++ clang libclang-rt-dev lld cmake ninja-build ccache git python3-venv
  libfmt-dev libcli11-dev nlohmann-json3-dev
  clang-format clang-tidy shellcheck doxygen pkg-config dpkg-dev file
  openmpi-bin libopenmpi-dev mpich slurmctld slurmd slurm-client iproute2 nftables
)
python_tools=(gcovr==8.9 mypy==2.5.0 ruff==0.17.8)
mapfile -t -O "${#python_tools[@]}" python_tools <docs/site/requirements.txt

# The two ends of the supported range, from NVIDIA's wheels. CCCL's wheels before 12.3 leave out
# <nv/target>, which cuda_fp16.h includes.
oldest_wheels=(nvidia-cuda-runtime-cu12==12.0.107 nvidia-cuda-nvcc-cu12==12.0.76
  nvidia-cuda-cccl-cu12==12.3.101.post1 nvidia-nvtx-cu12==12.0.76 nvidia-nccl-cu12==2.19.3)
newest_wheels=(nvidia-cuda-runtime==13.5.76 nvidia-cuda-crt==13.5.79
  nvidia-cuda-cccl==13.3.5.0.6 nvidia-nvtx==13.5.76 nvidia-nccl-cu13==2.32.7)
rmm_wheels=(librmm-cu13==26.10.0 rapids-logger==0.3.0)

downloads=${builds:?}/deps

install_system_packages() {
  local package missing=() sudo=()
  for package in "${system_packages[@]}"; do
    [[ $(dpkg-query -Wf '${db:Status-Status}' "$package" 2>&1) == installed ]] || missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  ((EUID == 0)) || sudo=(sudo)
  "${sudo[@]}" apt-get update -qq
  "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends \
    -o DPkg::Lock::Timeout=300 "${missing[@]}" >/dev/null
}

# once FOLDER COMMAND...: runs an installer unless that very command has filled FOLDER.
once() {
  [[ -f $1/.complete && $(<"$1/.complete") == "${*:2}" ]] && return
  rm -rf "$1"
  "${@:2}"
  echo "${*:2}" >"$1/.complete"
}

# Python compiles the few modules that are used when it first imports them.
make_venv() {
  python3 -m venv --without-pip "$1"
  python3 -m pip --python "$1/bin/python" install --quiet --no-compile "${@:2}"
}

use_python_tools() {
  once "$downloads/python" make_venv "$downloads/python" "${python_tools[@]}"
  tools=$downloads/python/bin
}

# Puts torchrun, and nothing else of its environment, on PATH. PyPI's PyTorch would bring several
# gigabytes of CUDA libraries, so this is conda-forge's build for CPUs.
use_torchrun() {
  have torchrun && return
  have micromamba || { echo "Without micromamba there is no torchrun, and its tests will be skipped" && return; }
  local folder=$downloads/torch
  once "$folder" micromamba create --yes --quiet --prefix "$folder" --override-channels \
    --channel conda-forge python=3.11 'pytorch=*=cpu_generic*'
  mkdir -p "$folder/exported"
  ln -sf "$folder/bin/torchrun" "$folder/exported"
  PATH=$PATH:$folder/exported
}

# tests/hosts looks for it here.
install_rmm() {
  once "$downloads/rmm" python3 -m pip install --quiet --root-user-action ignore --no-deps \
    --target "$downloads/rmm" "${rmm_wheels[@]}"
}

# tests/bench looks for it here. Among the Python tools, mypy would spend long on its types.
install_matplotlib() {
  once "$downloads/matplotlib" python3 -m pip install --quiet --root-user-action ignore \
    --no-warn-conflicts --no-compile --target "$downloads/matplotlib" matplotlib==3.11.2
}

# use_vendors oldest|newest: sets vendor_roots (for CMake) and vendor_flags (for a compiler).
use_vendors() {
  local folder=$downloads/$1 cuda=cu13 wheels=("${newest_wheels[@]}") include
  if [[ $1 == oldest ]]; then cuda=cuda_runtime wheels=("${oldest_wheels[@]}"); fi
  once "$folder" python3 -m pip install --quiet --root-user-action ignore --no-deps \
    --target "$folder" "${wheels[@]}"
  vendor_roots="-DCUDAToolkit_ROOT=$folder/nvidia/$cuda -DNCCL_ROOT=$folder/nvidia/nccl"
  vendor_flags=()
  for include in "$folder"/nvidia/*/include; do vendor_flags+=(-isystem "$include"); done
}
