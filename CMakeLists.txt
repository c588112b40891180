cmake_minimum_required(VERSION 3.25)
project(anynpu VERSION 0.1.0 LANGUAGES NONE)
include(cmake/Compilers.cmake)

option(ANYNPU_CUDA "Build the cuda engine if nvcc is found" ON)
option(ANYNPU_HOPPER "With it, build machine code for Hopper and the kernels that need it" ON)
option(ANYNPU_TORCH "Build the PyTorch backend and the Python extension" OFF)
option(ANYNPU_TESTS "Build the C++ tests" OFF)
option(ANYNPU_RUNTIME_ONLY "Leave out the operators and the C API, which the C++ tests do not need" OFF)
option(ANYNPU_WERROR "Treat warnings as errors" OFF)
set(ANYNPU_SANITIZE "" CACHE STRING "Sanitizers to build with, as given to -fsanitize")

include(cmake/Toolchain.cmake)
include(cmake/Units.cmake)

# Each layer uses only those before it.
add_subdirectory(src/runtime)
if(NOT ANYNPU_RUNTIME_ONLY)
  add_subdirectory(src/ops)
  add_subdirectory(src/acl)
endif()
# A host kernel includes itself once for each SIMD target.
anynpu_compile_in_units(anynpu "/src/ops/.*host" alone)
if(ANYNPU_TORCH)
  include(cmake/Torch.cmake)
  add_subdirectory(src/torch)
  add_subdirectory(src/python)
endif()

if(ANYNPU_TESTS)
  add_subdirectory(tests/cpp)
endif()

if(ANYNPU_SANITIZE MATCHES "fuzzer-no-link")
  add_subdirectory(tests/fuzz)
endif()
