# Compilers, flags and the install layout that all targets share.

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()

set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)

# Fused multiply-adds stay off so that both engines round alike.
add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:-Wall;-Wextra;-ffp-contract=off>"
                    "$<$<COMPILE_LANGUAGE:CXX>:-Wno-missing-field-initializers>")
# Each operator makes dozens of calls within and between the libraries: let them go directly.
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-fno-plt;-fno-semantic-interposition>")
if(ANYNPU_WERROR)
  add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:-Werror>")
endif()

if(ANYNPU_SANITIZE)
  set(ANYNPU_CUDA OFF)
  add_compile_options(-fsanitize=${ANYNPU_SANITIZE} -fno-sanitize-recover=all
                      -fno-omit-frame-pointer -g1)
  add_link_options(-fsanitize=${ANYNPU_SANITIZE})
endif()

if(ANYNPU_CUDA)
  include(CheckLanguage)
  check_language(CUDA)
  if(CMAKE_CUDA_COMPILER)
    # Machine code for Hopper, and PTX that the driver compiles for any GPU from Ampere on.
    if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
      set(CMAKE_CUDA_ARCHITECTURES 80-virtual)
      if(ANYNPU_HOPPER)
        list(APPEND CMAKE_CUDA_ARCHITECTURES 90a-real)
      endif()
    endif()
    enable_language(CUDA)
    add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;--fmad=false>")
    if(CMAKE_VERSION VERSION_LESS 3.25.2)  # It does not know nvcc's flag for C++20.
      set(CMAKE_CUDA_STANDARD 17)
      set(CMAKE_CUDA17_STANDARD_COMPILE_OPTION -std=c++20)
      set(CMAKE_CUDA17_EXTENSION_COMPILE_OPTION -std=c++20)
    else()
      set(CMAKE_CUDA_STANDARD 20)
    endif()
  else()
    message(STATUS "No CUDA compiler found: building the host engine only")
    set(ANYNPU_CUDA OFF)
  endif()
endif()

find_package(Threads REQUIRED)

# The libraries form a tree laid out like CANN's: the install prefix, or anynpu/cann in the wheel.
if(SKBUILD)
  set(ANYNPU_CANN_DIR anynpu/cann)
else()
  set(ANYNPU_CANN_DIR .)
endif()
cmake_path(SET ANYNPU_LIB_DIR NORMALIZE ${ANYNPU_CANN_DIR}/lib64)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib64)
set(CMAKE_INSTALL_RPATH "$ORIGIN")
