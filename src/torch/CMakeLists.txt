# libtorch_npu: the PrivateUse1 backend. It needs neither CUDA's headers nor Python's.

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
add_library(torch_npu SHARED ${sources})
target_link_libraries(torch_npu PUBLIC anynpu torch::cpu)
# PyTorch's headers take several seconds in each unit, so there are few.
anynpu_compile_in_units(torch_npu /npu_ops/ npu_ops:26 "/(forward|aten)/" operators
                        /distributed/ distributed . device)
# This is glue: -O2 is as fast as -O3 here, and compiles sooner.
target_compile_options(torch_npu PRIVATE $<$<CONFIG:Release>:-O2>)

# at::parallel_for is inline, and runs serially unless its caller is compiled with OpenMP.
if(TORCH_USES_OPENMP)
  set_source_files_properties(device/thread_pool.cpp PROPERTIES COMPILE_OPTIONS -fopenmp)
endif()

set_target_properties(torch_npu PROPERTIES INSTALL_RPATH "$ORIGIN/../../${ANYNPU_LIB_DIR}")
install(TARGETS torch_npu LIBRARY DESTINATION torch_npu/lib)

# The headers for extensions, which look for ACL's under third_party.
install(DIRECTORY include/ DESTINATION torch_npu/include)
foreach(name acl acl_base acl_rt)
  set(header ${CMAKE_CURRENT_BINARY_DIR}/acl/${name}.h)
  file(CONFIGURE OUTPUT ${header}
       CONTENT "#include \"../../../../../../${ANYNPU_CANN_DIR}/include/acl/${name}.h\"\n")
  install(FILES ${header} DESTINATION torch_npu/include/third_party/acl/inc/acl)
endforeach()
