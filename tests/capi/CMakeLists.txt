# pytest covers the tree in the wheel. These cover the one that `cmake --install` makes.

set(prefix ${CMAKE_CURRENT_BINARY_DIR}/prefix)
add_test(NAME install COMMAND ${CMAKE_COMMAND} --install ${PROJECT_BINARY_DIR} --prefix ${prefix})
add_test(NAME installed_example COMMAND ${CMAKE_CTEST_COMMAND}
    --build-and-test ${PROJECT_SOURCE_DIR}/examples/permute_with_ep_grad example
    --build-generator ${CMAKE_GENERATOR} --build-options -DCMAKE_PREFIX_PATH=${prefix}
    --test-command permute_with_ep_grad)
set_tests_properties(install PROPERTIES FIXTURES_SETUP installed)
set_tests_properties(installed_example PROPERTIES FIXTURES_REQUIRED installed
    PASS_REGULAR_EXPRESSION "tokens_grad: 10 20 1001 2002 100 200")

if(TARGET cpp_tests)
  add_dependencies(cpp_tests ascendcl nnopbase opapi opapi_transformer hccl)
endif()
