# libtorch_npu: the PrivateUse1 backend. It needs neither CUDA's headers nor Python's.

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
add_library(torch_npu SHARED ${sources})
target_link_libraries(torch_npu PUBLIC anynpu torch::cpu)
target_precompile_headers(torch_npu PRIVATE <torch/pch.h>)
# This is glue: -O2 is as fast as -O3 here, and compiles sooner.
target_compile_options(torch_npu PRIVATE $<$<CONFIG:Release>:-O2>)

# at::parallel_for is inline, and runs serially unless its caller is compiled with OpenMP.
if(TORCH_USES_OPENMP)
  set_source_files_properties(device/thread_pool.cpp PROPERTIES
      COMPILE_OPTIONS -fopenmp SKIP_PRECOMPILE_HEADERS ON)
endif()

set_target_properties(torch_npu PROPERTIES INSTALL_RPATH "$ORIGIN/../../${ANYNPU_LIB_DIR}")
install(TARGETS torch_npu LIBRARY DESTINATION torch_npu/lib)
