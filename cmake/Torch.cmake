# Imported targets for the installed PyTorch. find_package(Torch) would demand a CUDA toolkit.

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} ${PROJECT_SOURCE_DIR}/tools/packaging/find_torch.py
                OUTPUT_VARIABLE found OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
list(GET found 0 TORCH_DIR)
list(GET found 1 TORCH_VERSION)
message(STATUS "Building against torch ${TORCH_VERSION} in ${TORCH_DIR}")

# conda keeps headers and libraries outside the package, in its prefix.
set(roots ${TORCH_DIR} ${TORCH_DIR}/../../../..)
find_path(torch_include ATen/Config.h HINTS ${roots} PATH_SUFFIXES include
          NO_DEFAULT_PATH NO_CACHE REQUIRED)

foreach(name c10 torch_cpu torch_python)
  find_library(${name}_path ${name} HINTS ${roots} PATH_SUFFIXES lib
               NO_DEFAULT_PATH NO_CACHE REQUIRED)
endforeach()

add_library(torch::cpu INTERFACE IMPORTED)
target_include_directories(torch::cpu INTERFACE
                           ${torch_include} ${torch_include}/torch/csrc/api/include)
target_link_libraries(torch::cpu INTERFACE ${c10_path} ${torch_cpu_path})
# Makes ATen's own headers include single operators too, as PyTorch's build does.
target_compile_definitions(torch::cpu INTERFACE AT_PER_OPERATOR_HEADERS)

add_library(torch::python INTERFACE IMPORTED)
target_link_libraries(torch::python INTERFACE torch::cpu ${torch_python_path})

file(STRINGS ${torch_include}/ATen/Config.h TORCH_USES_OPENMP REGEX "AT_PARALLEL_OPENMP 1")
