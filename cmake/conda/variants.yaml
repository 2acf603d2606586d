# The simulator and the doctor fit this major version of CUDA. Version 12 runs on more drivers.
cuda_version: ["12.9"]
cxx_compiler_version: ["14"]
c_stdlib: [sysroot]
c_stdlib_version: ["2.28"]
