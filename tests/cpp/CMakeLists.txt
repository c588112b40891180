# One GoogleTest program per folder. They need no PyTorch.

find_package(GTest REQUIRED)

function(anynpu_add_tests folder)
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  add_executable(${folder}_tests ${sources})
  target_link_libraries(${folder}_tests PRIVATE GTest::gtest_main ${ARGN})
  add_test(NAME ${folder} COMMAND ${folder}_tests)
endfunction()
