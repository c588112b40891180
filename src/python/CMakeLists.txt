# torch_npu._C, the only code that knows Python. It uses the pybind11 that ships with torch.

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
Python_add_library(_C MODULE WITH_SOABI ${sources})
target_link_libraries(_C PRIVATE torch_npu torch::python)
anynpu_compile_in_units(_C)
target_compile_options(_C PRIVATE $<$<CONFIG:Release>:-O1>)
set_target_properties(_C PROPERTIES INSTALL_RPATH "$ORIGIN/lib;$ORIGIN/../${ANYNPU_LIB_DIR}")
install(TARGETS _C LIBRARY DESTINATION torch_npu)

execute_process(COMMAND git rev-parse HEAD WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}
                OUTPUT_VARIABLE GIT_VERSION OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
configure_file(${PROJECT_SOURCE_DIR}/cmake/version.py.in version.py @ONLY)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/version.py DESTINATION torch_npu)
