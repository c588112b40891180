# The grouped products for Hopper take their instructions from CUTLASS's headers: those under
# CUTLASS_DIR, or else those of the Python package in requirements-cuda.txt.

if(NOT CMAKE_CUDA_ARCHITECTURES MATCHES 90a)
  target_compile_definitions(anynpu_cuda PRIVATE ANYNPU_HAS_CUTLASS=0)
  return()
endif()

find_package(Python COMPONENTS Interpreter QUIET)
if(Python_FOUND)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
            "import importlib.util as u; print(u.find_spec('cutlass_library').submodule_search_locations[0])"
    OUTPUT_VARIABLE package OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
endif()
find_path(cutlass_include cute/arch/mma_sm90.hpp HINTS ${CUTLASS_DIR} ENV CUTLASS_DIR ${package}
          PATH_SUFFIXES include source/include NO_CACHE)

if(cutlass_include)
  target_include_directories(anynpu_cuda SYSTEM PRIVATE ${cutlass_include})
  target_compile_definitions(anynpu_cuda PRIVATE ANYNPU_HAS_CUTLASS=1)
else()
  message(WARNING "No CUTLASS found: grouped products will take the slower path through PyTorch. "
                  "Install it with: pip install --no-deps -r requirements-cuda.txt")
  target_compile_definitions(anynpu_cuda PRIVATE ANYNPU_HAS_CUTLASS=0)
endif()
