# A new operator needs no entry here: its files are found by their endings.

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
target_sources(anynpu PRIVATE ${sources})

if(ANYNPU_CUDA)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cu)
  target_sources(anynpu_cuda PRIVATE ${sources})
  include(${PROJECT_SOURCE_DIR}/cmake/Cutlass.cmake)
endif()
