cmake_minimum_required(VERSION 3.18)
project(pukan_triton LANGUAGES CXX)

# One library for each instruction set, named as `torch.backends.cpu.get_cpu_capability()` names it.
# Separate libraries keep the linker from mixing one set's inline functions into another's.
function(add_kernels name)
  add_library(${name} MODULE csrc/primitives.cpp)
  target_compile_features(${name} PRIVATE cxx_std_17)
  target_compile_options(${name} PRIVATE -Wall -Wextra -Wno-psabi -ffp-contract=fast ${ARGN})
  set_target_properties(${name} PROPERTIES PREFIX "" CXX_VISIBILITY_PRESET hidden)
  install(TARGETS ${name} DESTINATION _pukan_triton_cpu)
endfunction()

add_kernels(default)  # SSE2 on x86-64, NEON on aarch64
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  add_kernels(avx2 -mavx2 -mfma)
  add_kernels(avx512 -mavx512f -mavx512vl -mavx512dq -mavx512bw -mfma)
endif()
